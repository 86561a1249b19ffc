"""What the ops' folders share."""
