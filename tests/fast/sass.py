"""Checks that follow registers through a kernel's machine code."""

import re

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@\S+ )?(\S+) ?(.*?) ?;")
# The constant in a descriptor's high word, which may also be subtracted as its complement.
_SWIZZLE = re.compile(r"-0x[0-9a-f]{8}|0x([48c]000|[37b]fff)[0-9a-f]{4}\b")


def _after(highs, is_predicated, name, operands):
    """Return the uniform registers that can hold a descriptor's high word after an instruction."""
    if not (written := re.match(r"UR(\d+),(.*)", operands)):
        return highs
    target, sources = int(written[1]), [int(number) for number in re.findall(r"UR(\d+)", written[2])]
    is_wide = ".64" in name or ".WIDE" in name
    sources = [source + 1 for source in sources] if is_wide else sources
    is_high = name == "R2UR" or _SWIZZLE.search(written[2]) or highs.intersection(sources)
    return (highs if is_predicated else highs - {target, target + is_wide}) | ({target + is_wide} if is_high else set())


def has_unset_descriptor(sass):
    """Return whether some path reaches a wgmma without having made its descriptor.

    If both sides of a branch use one descriptor, ptxas 12.8 can make it on one side only.
    """
    code = {int(at, 16): rest for at, *rest in _INSTRUCTION.findall(sass)}
    known, waiting = {0: frozenset()}, [0]
    while waiting:
        at = waiting.pop()
        predicate, name, operands = code[at]
        highs = _after(known[at], predicate, name, operands)
        if (descriptor := re.search(r"gdesc\[UR(\d+)\]", operands)) and int(descriptor[1]) + 3 not in highs:
            return True
        following = [int(operands.split()[-1], 16)] if name.startswith("BRA") else []
        if predicate or "," in operands or not name.startswith(("BRA", "EXIT")):
            following.append(at + 16)
        for successor in following:
            if successor in code and (successor not in known or not known[successor] <= highs):
                known[successor] = known.get(successor, highs) & highs
                waiting.append(successor)
    return False


def has_fused_lane_sum(sass):
    """Return whether a lane adds an unrounded product to another lane's sum, so that their copies of it can differ."""
    shuffled = set()
    for _, _, name, operands in _INSTRUCTION.findall(sass):
        if registers := re.findall(r"\bR\d+", operands):
            if name.startswith("FFMA") and registers[-1] in shuffled:
                return True
            (shuffled.add if name.startswith("SHFL.BFLY") else shuffled.discard)(registers[0])
    return False
