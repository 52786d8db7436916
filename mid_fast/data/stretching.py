"""From a frame of more than 8 bits to grey levels, unmoved by a sensor's bad pixels."""

import cv2
import numpy as np

# A value is bad if an empty gap of this many times the scene's range parts it from the scene, and it lies in...
_THIN_GAP = 1  # a speck or a line, which real things are not
_SMALL_GAP, _SMALL_PERCENT = 4, 3  # a cluster of any shape, which might be a small hot thing
_FILLER_GAP = 2  # up to half the frame, all of it one value that means "no data"


def stretched(frame: np.ndarray) -> np.ndarray:
    """uint8, from the scene's coldest value (black) to its hottest (white). NaN and infinite pixels are black.

    Bad specks and lines are filled in from their neighbours; larger bad patches come out black or white.
    """
    top = np.iinfo(frame.dtype).max if frame.dtype.kind in "iu" else np.inf
    frame = frame.astype(np.float64)
    finite = np.isfinite(frame)
    if not finite.any():
        raise ValueError("it has no finite pixel")
    thickness = np.ones((5, 5) if min(frame.shape[:2]) >= 32 else (3, 3), np.uint8)
    low, high = _scene_range(
        np.where(finite, frame, np.median(frame[finite])) if not finite.all() else frame, top, thickness
    )
    levels = np.rint((np.where(finite, frame, low).clip(low, high) - low) * (255 / (high - low or 1))).astype(np.uint8)

    bad = (finite & ((frame < low) | (frame > high))).reshape(*frame.shape[:2], -1).any(2).astype(np.uint8)
    if bad.any():
        return cv2.inpaint(levels, cv2.morphologyEx(bad, cv2.MORPH_TOPHAT, thickness), 2, cv2.INPAINT_NS)
    return levels


def _scene_range(frame: np.ndarray, top: float, thickness: np.ndarray) -> tuple[float, float]:
    """The least and the greatest value that is not bad. For a clean frame, its minimum and maximum."""
    ordered = np.sort(frame, axis=None)
    for filler in ordered[0], ordered[-1]:
        if (filler <= 0 or filler == top) and 2 * len(rest := ordered[ordered != filler]) > len(ordered):
            low, high = _middle(rest, _SMALL_PERCENT)
            if 0 < _FILLER_GAP * (high - low) < max(rest[0] - filler, filler - rest[-1]):
                ordered = rest

    frame, quartiles = frame.clip(ordered[0], ordered[-1]), _middle(ordered, 25)
    # The extremes of what is not thin.
    coldest, hottest = float(cv2.dilate(frame, thickness).min()), float(cv2.erode(frame, thickness).max())
    thin = _reach(ordered, min(coldest, quartiles[0]), max(hottest, quartiles[1]), _THIN_GAP)
    small = _reach(ordered, *_middle(ordered, _SMALL_PERCENT), _SMALL_GAP)
    return max(thin[0], small[0]), min(thin[1], small[1])


def _middle(ordered: np.ndarray, percent: float) -> tuple[float, float]:
    """The range that leaves out that share of the sorted values at each end."""
    skipped = round((len(ordered) - 1) * percent / 100)
    return ordered[skipped], ordered[-1 - skipped]


def _reach(ordered: np.ndarray, low: float, high: float, gap: float) -> tuple[float, float]:
    """Widens [low, high] over the sorted values, up to a gap of `gap` times its width, if it has a width."""
    breaks = np.flatnonzero(np.diff(ordered) > gap * (high - low or np.inf))
    before, after = ordered[breaks], ordered[breaks + 1]
    return after[after <= low].max(initial=ordered[0]), before[before >= high].min(initial=ordered[-1])
