"""The cases of each of twinops' ops."""

from importlib import import_module

from twinops.fast.op import OPS
from twinops.parity.judge.cases import OpSpec

SPECS: dict[str, OpSpec] = {
    name: getattr(import_module(f"{__name__}.{op.spec_module}"), name.upper()) for name, op in OPS.items()
}
