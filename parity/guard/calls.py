"""Record the shapes, strides and dtypes of a model's calls, for `twinops check --from`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from twinops.errors import UsageError
from twinops.ops import op_names
from twinops.parity.check.recorded import RecordedCall, calls_file, read_calls, write_calls
from twinops.parity.guard.step import TappedModel
from twinops.parity.guard.tracing import Call


@contextmanager
def record_calls(model: TappedModel, folder: Path) -> Iterator[set[str]]:
    """Add the calls of the passes that are traced in here to those in `folder`, and yield the names of their ops.

    Raise OSError if the file cannot be read or written.
    """
    seen: dict[str, RecordedCall] = {}
    ops: set[str] = set()

    def record(call: Call) -> None:
        recorded = RecordedCall.of(call.op, call.kernel.source if call.kernel else None, call.arguments)
        seen.setdefault(recorded.key, recorded)
        ops.add(call.op)

    model.taps.listeners.append(record)
    try:
        yield ops
    finally:
        model.taps.listeners.remove(record)
    path = calls_file(folder, model.ranks.rank)
    try:
        earlier = read_calls(path) if seen and path.exists() else []
    except UsageError as error:
        raise OSError(str(error)) from error
    known = {call.key for call in earlier if call.op in op_names()}
    if new := [call for key, call in seen.items() if key not in known]:
        write_calls(path, [*earlier, *new])
