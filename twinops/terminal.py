"""Print text that may come from a user's files, without letting it control the terminal."""

import re
import sys

# Control characters but for tab and newline, marks that reorder text, and the surrogates of undecodable file names.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object) -> str:
    r"""Return `text` with each character that a terminal would obey written as an escape, such as `\x1b`."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), str(text))


def say(text: object, *, error: bool = False) -> None:
    """Print a line to standard output, or to standard error."""
    file = sys.stderr if error else sys.stdout
    encoding = file.encoding or "utf-8"
    print(printable(text).encode(encoding, "backslashreplace").decode(encoding), file=file, flush=True)
