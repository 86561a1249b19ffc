"""Tell hardware from software by what repeats: a wrong call, on its own rank and on the others, and a whole step."""

import math
from collections.abc import Sequence
from dataclasses import replace

from twinops.parity.environment import describe_environment
from twinops.parity.guard.capture import Capture
from twinops.parity.guard.finding import Finding, identify
from twinops.parity.guard.step import Rerun, TappedModel, TrainingStep

REPEATS = 4
BEYOND_ROUNDING = 0.01  # atomic adds change a sum by far less than this share


def cross_examine(finding: Finding, model: TappedModel) -> Finding:
    """Repeat the call of a kernel at fault on every rank, and blame the card if it is wrong on one rank only."""
    if finding.cause != "kernel" or (capture := finding.capture) is None:
        return finding
    ranks = model.ranks
    call, backend = finding.on_its_rank(ranks, lambda: (capture.inputs_only(), model.backend_of(capture)))
    reports = ranks.all_gather(_repeat(model.received(call), backend, model), patient=True)
    if (own := reports[finding.rank]) is None:
        return finding
    environment, failures = own
    if failures < REPEATS:
        detail = f"{finding.detail}. It does not repeat: alone, it is wrong on {failures} of {REPEATS} runs"
        return replace(finding, detail=detail, facts=finding.facts | {"repeats": False})
    # Another kind of card runs other code, so its being right clears no kernel.
    peers = [one[1] for rank, one in enumerate(reports) if one and one[0] == environment and rank != finding.rank]
    if not peers or any(peers):
        return finding
    card = identify(finding.rank, ranks)
    detail = (
        f"{finding.detail}. The call is wrong every time on rank {card['rank']}, on the host {card['host']}, "
        f"and right every time on {len(peers)} other rank{'s' * (len(peers) > 1)} with the same device and software"
    )
    return replace(finding, cause="hardware", detail=detail, facts=finding.facts | card)


def _repeat(call: Capture, backend: str, model: TappedModel) -> tuple[dict[str, str], int] | None:
    """Return this rank's environment and how often the call is wrong here, or None if it cannot tell."""
    try:
        statuses = [call.judge(model.function_of(call), model.device).status for _ in range(REPEATS)]
        environment = describe_environment(model.device, backend)
    except Exception:  # such as a lack of memory. The first verdict stands, and the other ranks are waiting
        return None
    return (environment, statuses.count("fail")) if {*statuses} <= {"pass", "fail"} else None


def explain_sound_reruns(step: TrainingStep, repeats: Sequence[Rerun]) -> Finding:
    """Return the cause of a bad step that is sound whenever it is traced. `repeats` ran untraced, as the step did."""
    bad, losses = sum(bool(one.problem) for one in repeats), [one.loss for one in repeats]
    if bad == len(repeats):
        detail = "it goes wrong every time, but never uncompiled and traced. A race that tracing hides looks the same"
        return Finding("compiler", detail)
    if bad:
        detail = f"it goes wrong again on {bad} of {len(repeats)} runs, and never when traced: suspect a race or a card"
        return Finding("unknown", detail, facts={"repeats": False})
    if not math.isclose(min(losses), max(losses), rel_tol=BEYOND_ROUNDING):
        detail = (
            "each run of the step gives another loss, so it cannot be traced: it must repeat its data and its draws"
        )
        return Finding("unknown", detail)
    detail = f"the step is sound on {len(repeats)} more runs, and when traced: suspect the hardware, or a rare race"
    if (rank := 0 if step.model.ranks.size == 1 else step.began_on) is None:
        return Finding("transient", detail)
    card = identify(rank, step.model.ranks)
    return Finding("transient", f"{detail}. It began on rank {rank}, on the host {card['host']}", facts=card)
