"""One module for each kind of video training."""
