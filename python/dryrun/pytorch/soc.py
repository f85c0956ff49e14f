"""What torch_npu derives from a card's name."""

from dryrun import runs

# The release that goes with torch_npu 26.1.
CANN = "9.1.0"
# The names in torch_npu's SocVersion, by the ordinal of the first.
_FAMILIES = {
    100: ("910", "910PremiumA 910ProA 910A 910ProB 910B"),
    200: ("310p", "310P1 310P2 310P3 310P4 310P5 310P7"),
    220: ("a2", "910B1 910B2 910B2C 910B3 910B4 910B4-1"),
    250: ("a2", "910_9391 910_9392 910_9381 910_9382 910_9372 910_9362"),
}


def _describe() -> tuple[str, int]:
    profile = runs.current().profile
    name = profile.product_name.removeprefix("Ascend")
    for first, (family, names) in _FAMILIES.items():
        if name in names.split():
            return family, first + names.split().index(name)
    return "a2" if profile.fused_attention else "910", -1


def chip() -> str:
    return _describe()[0]


def version() -> int:
    return _describe()[1]
