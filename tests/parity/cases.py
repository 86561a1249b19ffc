from twinops.parity import SPECS
from twinops.parity.check.plan import families_of


def families(ops, dtypes):
    """Return the families of some of twinops' own ops."""
    return [family for op in ops for dtype in dtypes for family in families_of(SPECS[op], dtype)]
