"""The check for a wgmma descriptor that the assembler left unmade."""

import pytest

from tests.fast.sass import has_unset_descriptor

MAKE, DERIVE = "UMOV UR59, 0x40000040", "UIADD3.64 UR6, UR58, 0x80, URZ"
MATMUL = "HGMMA.64x64x16.F32.BF16 R24, R104, gdesc[UR4].tnspB, R24"


def listing(*instructions):
    return "\n".join(f"        /*{16 * index:04x}*/    {one} ;" for index, one in enumerate(instructions))


@pytest.mark.parametrize(
    ("instructions", "is_unset"),
    [
        ((MAKE, "@P6 BRA 0x50", DERIVE, MATMUL, "EXIT", DERIVE, MATMUL, "EXIT"), False),
        (("@P6 BRA 0x50", MAKE, DERIVE, MATMUL, "EXIT", DERIVE, MATMUL, "EXIT"), True),
        ((MAKE, DERIVE, MATMUL, "@P0 BRA 0x20", "EXIT"), False),
        ((MAKE, DERIVE, MATMUL, "UMOV UR7, URZ", "@P0 BRA 0x20", "EXIT"), True),
    ],
    ids=["before a branch", "on one side", "before a loop", "overwritten in a loop"],
)
def test_a_descriptor_must_be_made_on_every_path(instructions, is_unset):
    assert has_unset_descriptor(listing(*instructions)) == is_unset
