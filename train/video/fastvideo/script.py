"""Read the words of a launch script's FastVideo command. The script is never run, and no environment is read.

The parser finds the statements, but drops spaces inside words, so quoting, variables and word splitting are done here.
What only running the script would tell, such as a command's output, is left in a word as a gap that says why.
"""

import operator
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from twinops.errors import UsageError
from twinops.extras import import_extra
from twinops.files import read_text

MAX_BYTES = 2**20
BACKEND = "FASTVIDEO_ATTENTION_BACKEND"
TRAINER = "fastvideo.train.entrypoint.train"
YAML = re.compile(r".*\.ya?ml", re.IGNORECASE)

_SECRET = re.compile("KEY|TOKEN|SECRET|PASSW|CREDENTIAL|AUTH", re.IGNORECASE)
_MARK = re.compile(r"--(pretrained[-_])?model[-_](name[-_]or[-_])?path|(.*/)?fastvideo.train.entrypoint.train(\.py)?$")
_IN_ORDER = ("program", "declaration_command", "variable_assignments", "redirected_statement", "pipeline")
_MOST_CHARACTERS = 2**16  # in a variable, which may be made of itself twice over

_GAP = "\0[^\0]*\0"
_NESTED = ("expansion", "command_substitution", "arithmetic_expansion", "process_substitution", "ansi_c_string")
_TOKEN = re.compile(rb"""\\.|\$(?:[A-Za-z_]\w*|[0-9@*#?!$])|\s+|[^\s\\$"'`#<>]+|.""", re.DOTALL)
_VARIABLE = re.compile(rb"\$\{?(\w+|[@*])(?:\[([@*]|[0-9]{1,6})\])?(\}?$|:?[-=])")
_OWN_FOLDER = re.compile(rb"""\$\(\s*dirname\s+"?\$(0|\{0\}|\{BASH_SOURCE(\[0\])?\})"?\s*\)""")
_FOLDER = re.compile(rb"\$\(\s*cd\s+(.*?)\s*&&\s*pwd\s*\)")
_ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.floordiv}


def read_command(path: Path, variables: Mapping[str, str] | None = None) -> list[str]:
    """Return the command's words, after the attention backend's assignment if the script sets one.

    `variables` hold throughout, whatever the script assigns to them.
    """
    text = read_text(path, MAX_BYTES)
    library, grammar = (import_extra(name, "reading a script", "video") for name in ("tree_sitter", "tree_sitter_bash"))
    # The parser would end a word at an escaped space, so it sees two letters there.
    masked = re.sub(r"\\.", lambda escape: "__" if escape[0] == "\\ " else escape[0], text)
    root = library.Parser(library.Language(grammar.language())).parse(masked.encode()).root_node
    if root.has_error or "\0" in text:
        broken = next((node for node in walk(root) if node.is_error or node.is_missing), root)
        raise UsageError(f"{path}, line {broken.start_point.row + 1} is not valid shell")
    for name in (variables or {}).keys() - {BACKEND}:
        if not re.search(rf"\b{name}\b", text):
            raise UsageError(f"{path} has no variable {name}")
    shell = _Shell(path, text, root, variables or {})
    try:
        shell.follow(root, certain=True)
    except RecursionError:
        raise UsageError(f"{path} is nested too deeply") from None
    if len(shell.commands) != 1:
        lines = " and ".join(str(line) for line, _ in shell.commands)
        problem = (
            f"training commands on lines {lines}: keep one" if lines else "no command with a --model_path or a config"
        )
        raise UsageError(f"{path} has {problem}")
    return shell.commands[0][1]


def unwrapped(words: Sequence[str]) -> list[str]:
    """Replace a call of FastVideo's run.sh with the command that it starts."""
    for at, (word, config) in enumerate(pairwise(words)):
        if Path(word).name == "run.sh" and YAML.fullmatch(config):
            return [*words[:at], TRAINER, "--config", *words[at + 1 :]]
    return list(words)


class _Shell:
    def __init__(self, path: Path, text: str, root: Any, variables: Mapping[str, str]) -> None:
        self.commands: list[tuple[int, list[str]]] = []
        self._path, self._words = path, Words(path, text.encode(), root)
        self._values = self._words.values
        for nodes in re.findall(r"^#SBATCH\s+(?:--nodes[= ]|-N ?)(\d+)\s*(?:#.*)?$", text, re.MULTILINE):
            self._values |= {"SLURM_JOB_NUM_NODES": [nodes], "SLURM_NNODES": [nodes]}
        self._words.given = {name: [_secret(name) or value] for name, value in variables.items()}

    def follow(self, node: Any, *, certain: bool) -> None:
        """Interpret `node`. In a branch, a loop or a function, an assignment is not `certain` to happen."""
        if node.type == "variable_assignment":
            self._assign(node, certain)
        elif node.type == "command":
            self._command(node)
        elif node.type in ("do_group", "compound_statement"):
            self._body(node)
        else:
            if node.type == "for_statement":
                name = node.child_by_field_name("variable").text.decode()
                self._values[name] = [gap(f"${name} changes in a loop")]
            if node.type == "unset_command":
                for name in (child.text.decode() for child in node.named_children):
                    self._values[name] = [] if certain else [gap(f"${name} may be unset")]
            for number, child in enumerate(node.named_children):
                self.follow(child, certain=certain and (node.type in _IN_ORDER or (node.type, number) == ("list", 0)))

    def _body(self, node: Any) -> None:
        """Follow a loop's or a function's body, which runs in order, but any number of times."""
        assignments = [one for one in walk(node) if one.type == "variable_assignment"]
        arguments = "123456789" if node.parent.type == "function_definition" else ""
        self._values |= {name: [gap(f"${name} is a function's argument")] for name in arguments}
        for assignment in assignments:
            self._assign(assignment, certain=False)
        for child in node.named_children:
            self.follow(child, certain=True)
        for assignment in assignments:
            self._assign(assignment, certain=False)
        for name in arguments:
            self._values.pop(name, None)

    def _assign(self, node: Any, certain: bool) -> None:
        name, value = node.child_by_field_name("name").text.decode(), node.child_by_field_name("value")
        name, indexed, _ = name.partition("[")
        appends, before = node.children[1].type == "+=", self._values.get(name, [])
        if secret := _secret(name):
            words = [secret]
        elif indexed or not certain:
            words = [gap(f"${name} is set on line {node.start_point.row + 1}, in a way that only running would tell")]
        elif value is not None and value.type == "array":
            words = before * appends + self._words.between(value.start_byte + 1, value.end_byte - 1)
        else:
            given = self._words.between(node.children[1].end_byte, node.end_byte, splitting=False)
            words = ["".join(before[:appends]) + " ".join(given)]
        if sum(map(len, words)) + len(words) > _MOST_CHARACTERS:
            raise UsageError(f"{self._path}: ${name} is over the limit of {_MOST_CHARACTERS:,} characters")
        self._values[name] = words

    def _command(self, node: Any) -> None:
        words = unwrapped(self._words.between(node.child_by_field_name("name").start_byte, node.end_byte))
        if words and words[0] not in ("echo", "printf") and any(map(_MARK.match, words)):
            backends = self._values.get(BACKEND, [])
            for own in node.named_children:
                if own.type == "variable_assignment" and own.children[0].text.decode() == BACKEND:
                    backends = self._words.between(own.children[1].end_byte, own.end_byte, splitting=False)
            backend = [f"{BACKEND}={value}" for value in backends if value]
            self.commands.append((node.start_point.row + 1, backend + words))


def _secret(name: str) -> str | None:
    return gap(f"${name} may be a secret, and is never copied") if _SECRET.search(name) else None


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
    """Expands and splits shell text into words. `values` holds each variable as an array."""

    def __init__(self, path: Path, source: bytes, root: Any) -> None:
        self.values: dict[str, list[str]] = {"HOME": ["~"], "PWD": ["."], "@": [], "*": []}
        self.given: dict[str, list[str]] = {}  # by the user, in place of the script's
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

    def _lookup(self, name: str) -> list[str] | None:
        return self.given.get(name, self.values.get(name))

    def _expanded(self, token: bytes, node: Any) -> list[str]:
        if _OWN_FOLDER.fullmatch(token):
            return [str(self._path.parent)]
        if node and (found := _FOLDER.fullmatch(token)):
            start = node.end_byte - len(token)
            folder = "".join(self.between(start + found.start(1), start + found.end(1), splitting=False))
            return [folder if gap_in(folder) else os.path.normpath(folder)]
        is_arithmetic = node and node.type == "arithmetic_expansion"
        if is_arithmetic and (number := self._number(node.named_children[0])) is not None:
            return [str(number)]
        if not (found := _VARIABLE.match(token)):
            why = f"line {node.start_point.row + 1} computes it, and the script is never run" if node else None
            return [gap(why or "bash sets it")]
        name, index, ending = (part.decode() for part in found.groups(b""))
        values = self._lookup(name)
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
        words = (self._lookup(node.text.decode()) or []) if is_name else self.between(node.start_byte, node.end_byte)
        return int(words[0]) if len(words) == 1 and re.fullmatch("0|[1-9][0-9]{0,8}", words[0]) else None
