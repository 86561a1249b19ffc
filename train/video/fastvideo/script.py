"""The words of a launch script's training command. The script is parsed and never run, and no environment is read."""

import re
from pathlib import Path
from typing import Any

from twinops.errors import UsageError
from twinops.extras import import_extra
from twinops.files import read_text
from twinops.train.video.fastvideo.words import Words, gap, walk

MAX_BYTES = 2**20
BACKEND = "FASTVIDEO_ATTENTION_BACKEND"

_SECRET = re.compile("KEY|TOKEN|SECRET|PASSW|CREDENTIAL|AUTH", re.IGNORECASE)
_FLAG = re.compile("--(pretrained[-_])?model[-_](name[-_]or[-_])?path")
_IN_ORDER = ("program", "declaration_command", "variable_assignments", "redirected_statement", "pipeline")
_MOST_CHARACTERS = 2**16  # in a variable, which may be made of itself twice over


def read_command(path: Path) -> list[str]:
    """It starts with the attention backend's assignment, if the script sets one."""
    text = read_text(path, MAX_BYTES)
    library, grammar = (import_extra(name, "reading a script", "video") for name in ("tree_sitter", "tree_sitter_bash"))
    # The parser would end a word at an escaped space, so it sees two letters there.
    masked = re.sub(r"\\.", lambda escape: "__" if escape[0] == "\\ " else escape[0], text)
    root = library.Parser(library.Language(grammar.language())).parse(masked.encode()).root_node
    if root.has_error or "\0" in text:
        broken = next((node for node in walk(root) if node.is_error or node.is_missing), root)
        raise UsageError(f"{path}, line {broken.start_point.row + 1} is not valid shell")
    shell = _Shell(path, text, root)
    try:
        shell.follow(root, certain=True)
    except RecursionError:
        raise UsageError(f"{path} is nested too deeply") from None
    if len(shell.commands) != 1:
        lines = " and ".join(str(line) for line, _ in shell.commands)
        problem = f"training commands on lines {lines}: keep one" if lines else "no command with a --model_path"
        raise UsageError(f"{path} has {problem}")
    return shell.commands[0][1]


class _Shell:
    def __init__(self, path: Path, text: str, root: Any) -> None:
        self.commands: list[tuple[int, list[str]]] = []
        self._path, self._words = path, Words(path, text.encode(), root)
        self._values = self._words.values
        for nodes in re.findall(r"^#SBATCH\s+(?:--nodes[= ]|-N ?)(\d+)\s*(?:#.*)?$", text, re.MULTILINE):
            self._values |= {"SLURM_JOB_NUM_NODES": [nodes], "SLURM_NNODES": [nodes]}

    def follow(self, node: Any, *, certain: bool) -> None:
        """In a branch, a loop or a function, an assignment may or may not happen."""
        if node.type == "variable_assignment":
            self._assign(node, certain)
        elif node.type == "command":
            self._command(node)
        else:
            if node.type == "for_statement":
                name = node.child_by_field_name("variable").text.decode()
                self._values[name] = [gap(f"${name} changes in a loop")]
            if node.type == "unset_command":
                for name in (child.text.decode() for child in node.named_children):
                    self._values[name] = [] if certain else [gap(f"${name} may be unset")]
            for number, child in enumerate(node.named_children):
                self.follow(child, certain=certain and (node.type in _IN_ORDER or (node.type, number) == ("list", 0)))

    def _assign(self, node: Any, certain: bool) -> None:
        name, value = node.child_by_field_name("name").text.decode(), node.child_by_field_name("value")
        name, indexed, _ = name.partition("[")
        appends, before = node.children[1].type == "+=", self._values.get(name, [])
        if _SECRET.search(name):
            words = [gap(f"${name} may be a secret, and is never copied")]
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
        words = self._words.between(node.child_by_field_name("name").start_byte, node.end_byte)
        if words and words[0] not in ("echo", "printf") and any(map(_FLAG.match, words)):
            backends = self._values.get(BACKEND, [])
            for own in node.named_children:
                if own.type == "variable_assignment" and own.children[0].text.decode() == BACKEND:
                    backends = self._words.between(own.children[1].end_byte, own.end_byte, splitting=False)
            backend = [f"{BACKEND}={value}" for value in backends if value]
            self.commands.append((node.start_point.row + 1, backend + words))
