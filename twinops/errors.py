"""Errors that the command line shows without a traceback."""


class UsageError(ValueError):
    """Bad input from the user. The message is one line that names the cause. Exit status 2."""


class RunError(RuntimeError):
    """Sound input, but the work could not be finished. Exit status 1."""
