"""The modalities, in the order of a batch's runs and of a layer's bases."""

from mid_fast.runtime.errors import UserError

MODALITIES = ("visible", "infrared")
PAIR, MIXED, ALL = slice(0, 2), slice(2, 3), slice(0, 3)

# ImageNet's, for both modalities.
PIXEL_MEAN, PIXEL_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def modality_index(modality: str) -> int:
    if modality not in MODALITIES:
        raise UserError(f"modality must be 'visible' or 'infrared', not {modality!r}")
    return MODALITIES.index(modality)
