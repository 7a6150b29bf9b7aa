"""Moves a mask with its image, and finds the regions that a changed image has clearly lost or gained."""

from typing import NamedTuple

import numpy as np

from nncov.data.mutators.geometry import Motion
from nncov.tasks.mask_labels import IGNORED

# A class is lost if it keeps less than this share of its pixels.
LEAST_KEPT = 0.5
# A class is too small to be tested below this share of the image, or this number of pixels.
LEAST_SHARE = 0.005
LEAST_PIXELS = 16
# A class is invented if it takes more than its own area, and more than this share of the image, from the others.
INVENTED_SHARE = 0.02
# A region that reached the edge of the image already is ignored once less than this share of it is in view.
LEAST_IN_VIEW = 0.6


class RegionChange(NamedTuple):
    """This says that many pixels of the class `expected` are now given the class `predicted`."""

    expected: int
    predicted: int
    share: float
    """For a lost class, the share of its pixels that it lost. For an invented one, its share of the image."""
    is_lost: bool


def move_regions(mask: np.ndarray, motion: Motion) -> np.ndarray:
    """Move a mask. Ignore what comes into view, and regions that the frame now cuts, which may be unrecognisable."""
    from scipy import ndimage

    regions = np.zeros(mask.shape, np.int32)
    for index in np.unique(mask[mask != IGNORED]):
        numbered, _ = ndimage.label(mask == index, np.ones((3, 3)))
        regions = np.where(numbered > 0, numbered + regions.max(), regions)
    moved_regions = motion.move_mask(regions, 0)
    areas = np.bincount(regions.ravel())
    a, b, _, c, d, _ = motion.inverse
    in_view = np.bincount(moved_regions.ravel(), minlength=len(areas)) * abs(a * d - b * c)
    was_at_edge = _touch_edge(regions, len(areas))
    is_cut = _touch_edge(moved_regions, len(areas)) & (~was_at_edge | (in_view < LEAST_IN_VIEW * areas))
    return np.where(is_cut[moved_regions], IGNORED, motion.move_mask(mask, IGNORED)).astype(mask.dtype)


def find_changes(target: np.ndarray, predicted: np.ndarray, slack: int) -> list[RegionChange]:
    """Return the lost classes, or else the invented ones. An outline may be off by `slack` pixels."""
    is_wrong = (target != predicted) & (target != IGNORED)
    if is_wrong.sum() < LEAST_PIXELS * (1 - LEAST_KEPT):
        return []
    count = int(max(target.max(), predicted.max())) + 1
    areas = np.bincount(target[target != IGNORED], minlength=count)
    is_lost = is_wrong & ~_is_nearby(target, predicted, slack)
    lost = np.bincount(target[is_lost], minlength=count)
    changes = [
        RegionChange(index, _most_common(predicted[is_lost & (target == index)]), lost[index] / areas[index], True)
        for index in np.flatnonzero((areas >= least_area(target)) & (lost > (1 - LEAST_KEPT) * areas)).tolist()
    ]
    if changes:
        return changes
    is_gained = is_wrong & ~_is_nearby(predicted, target, slack)
    gained = np.bincount(predicted[is_gained], minlength=count)
    return [
        RegionChange(_most_common(target[is_gained & (predicted == index)]), index, gained[index] / target.size, False)
        for index in np.flatnonzero(
            gained > np.maximum(areas, max(LEAST_PIXELS, INVENTED_SHARE * target.size))
        ).tolist()
    ]


def least_area(mask: np.ndarray) -> float:
    """Return the number of pixels that a class needs in order to be tested."""
    return max(LEAST_PIXELS, LEAST_SHARE * mask.size)


def _touch_edge(regions: np.ndarray, count: int) -> np.ndarray:
    return np.bincount(np.concatenate([regions[0], regions[-1], regions[:, 0], regions[:, -1]]), minlength=count) > 0


def _is_nearby(mask: np.ndarray, other: np.ndarray, slack: int) -> np.ndarray:
    """Return, for each pixel, whether `other` has its class `slack` pixels away in one of the eight directions."""
    height, width = mask.shape
    padded = np.pad(other, slack, mode="edge")
    offsets = (0, slack, 2 * slack)
    found: np.ndarray = np.any([padded[y : y + height, x : x + width] == mask for y in offsets for x in offsets], 0)
    return found


def _most_common(classes: np.ndarray) -> int:
    return int(np.bincount(classes).argmax())
