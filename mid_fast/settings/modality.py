"""The modalities, in the order of a batch's groups and of a layer's bases."""

from mid_fast.runtime.errors import UserError

MODALITIES = VISIBLE, INFRARED = "visible", "infrared"
# What users' folders and files may call them, in any case of letters.
MODALITY_NAMES = dict.fromkeys(("visible", "vis", "rgb", "colour", "color"), VISIBLE)
MODALITY_NAMES |= dict.fromkeys(("infrared", "ir", "nir", "lwir", "thermal"), INFRARED)
PAIR, MIXED, ALL = slice(0, 2), slice(2, 3), slice(0, 3)

# ImageNet's, for both modalities.
PIXEL_MEAN, PIXEL_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def modality_index(modality: str) -> int:
    """0 for `visible` and 1 for `infrared`; anything else is refused."""
    if modality not in MODALITIES:
        raise UserError(f"modality must be 'visible' or 'infrared', not {modality!r}")
    return MODALITIES.index(modality)
