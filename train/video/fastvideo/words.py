"""Shell quoting, variables and word splitting. The parser finds the statements, but drops spaces inside words.

What only running the script would tell, such as a command's output, is left in a word as a gap that says why.
"""

import operator
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_GAP = "\0[^\0]*\0"
_NESTED = ("expansion", "command_substitution", "arithmetic_expansion", "process_substitution", "ansi_c_string")
_TOKEN = re.compile(rb"""\\.|\$(?:[A-Za-z_]\w*|[0-9@*#?!$])|\s+|[^\s\\$"'`#<>]+|.""", re.DOTALL)
_VARIABLE = re.compile(rb"\$\{?(\w+|[@*])(?:\[([@*]|[0-9]{1,6})\])?(\}?$|:?[-=])")
_OWN_FOLDER = re.compile(rb"""\$\(\s*dirname\s+"?\$(0|\{0\}|\{BASH_SOURCE(\[0\])?\})"?\s*\)""")
_ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.floordiv}


def gap(why: str) -> str:
    return f"\0{why}\0"


def gap_in(word: str) -> str | None:
    return found[0][1:-1] if (found := re.search(_GAP, word)) else None


def walk(root: Any) -> Iterator[Any]:
    waiting = [root]
    while waiting:
        yield (node := waiting.pop())
        waiting += reversed(node.children)


class Words:
    """`values` holds each variable as an array."""

    def __init__(self, path: Path, source: bytes, root: Any) -> None:
        self.values: dict[str, list[str]] = {"HOME": ["~"], "PWD": ["."], "@": [], "*": []}
        self._path, self._source = path, source
        self._nested = {node.end_byte - len(node.text.lstrip()): node for node in walk(root) if node.type in _NESTED}

    def between(self, at: int, end: int, *, splitting: bool = True) -> list[str]:
        words: list[str] = []
        quoted = in_word = False

        def add(text: str) -> None:
            nonlocal in_word
            words[len(words) - in_word :] = [words[-1] + text if in_word else text]
            in_word = True

        while at < end:
            node = self._nested.get(at)
            token = self._source[at : node.end_byte] if node else _TOKEN.match(self._source, at, end)[0]  # type: ignore[index]
            if node or (token[:1] == b"$" and len(token) > 1):
                for number, value in enumerate(self._expanded(token, node)):
                    in_word = in_word and not number
                    for piece in re.findall(f"(?:{_GAP}|\\S)+|\\s+", value) if splitting and not quoted else [value]:
                        if piece.isspace() and splitting and not quoted:
                            in_word = False
                        else:
                            add(piece)
            elif token == b'"':
                quoted = not quoted
                if quoted and not re.match(rb'"\$(@|\{@\}|\{\w+\[@\]\})"', self._source[at : at + 200]):
                    add("")
            elif token[:1] == b"\\":
                if token != b"\\\n":
                    token = token if token.isascii() else self._source[at : at + 1]
                    add((token if quoted and token[1:] not in b'$`"\\' else token[1:]).decode())
            elif token == b"'" and not quoted:
                token = self._source[at : self._source.index(b"'", at + 1) + 1]
                add(token[1:-1].decode())
            elif token == b"#" and splitting and not (quoted or in_word):
                token = self._source[at:end].partition(b"\n")[0]
            elif token.isspace() and splitting and not quoted:
                in_word = False
            else:
                add(token.decode())
            at += len(token)
        return words

    def _expanded(self, token: bytes, node: Any) -> list[str]:
        if _OWN_FOLDER.fullmatch(token):
            return [str(self._path.parent)]
        if (
            node
            and node.type == "arithmetic_expansion"
            and (number := self._number(node.named_children[0])) is not None
        ):
            return [str(number)]
        if not (found := _VARIABLE.match(token)):
            return [
                gap(
                    f"line {node.start_point.row + 1} computes it, and the script is never run"
                    if node
                    else "bash sets it"
                )
            ]
        name, index, ending = (part.decode() for part in found.groups(b""))
        values = self.values.get(name)
        if ending.endswith(("-", "=")) and (values is None or (ending[0] == ":" and not any(values))):
            default = self.between(node.end_byte - len(token) + found.end(), node.end_byte - 1, splitting=False)
            if ending.endswith("="):
                self.values[name] = default
            return ["".join(default)]
        if values is None:
            return [gap(f"${name} is not set in the script")]
        if "@" in (name, index):
            return values
        return [" ".join(values)] if index == "*" else values[int(index or 0) :][:1]

    def _number(self, node: Any) -> int | None:
        if node.type == "parenthesized_expression":
            return self._number(node.named_children[0])
        if node.type == "binary_expression":
            (left, right), sign = map(self._number, node.named_children), node.children[1].type
            if left is None or right is None or sign not in _ARITHMETIC or (sign, right) == ("/", 0):
                return None
            return _ARITHMETIC[sign](left, right)
        is_name = node.type == "variable_name"
        words = self.values.get(node.text.decode(), []) if is_name else self.between(node.start_byte, node.end_byte)
        return int(words[0]) if len(words) == 1 and re.fullmatch("0|[1-9][0-9]{0,8}", words[0]) else None
