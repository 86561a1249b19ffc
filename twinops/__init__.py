"""Fast kernels, their readable references, and a trainer that runs only what has been checked."""

__version__ = "0.1.0"
