"""How a step's passes run."""
