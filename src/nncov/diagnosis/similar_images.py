"""Find pairs of images that are nearly equal, by their signatures, in close to linear time.

Random projection trees (Dasgupta and Freund 2008) propose pairs whose spectra are alike. Each pair is then aligned
(Lucas and Kanade 1981), and matches if little difference is left. How little depends on the images around it: two
handwritten ones are more alike than a photograph and its JPEG copy.
"""

from collections.abc import Iterator

import numpy as np
import scipy.fft

from nncov.data.properties import SIGNATURE_SIDE, InputProperties

_TREES = 8
_LEAF_SIZE = 384
_CHUNK = 1024
# An image's spacing is its distance to this neighbour. Copies must be far closer to each other than that.
_SPACING_RANK = 32
_MAX_DISTANCE_IN_SPACINGS = 0.8
_MAX_DIFFERENCE_IN_SPACINGS = 0.3
_MIN_TOLERANCE = 0.04  # The rounding of signatures alone can leave nearly this much.
_MAX_TINT_IN_CONTRASTS = 0.5
_ALIGNMENT_STEPS = 2
_TINY = 1e-6

_FREQUENCIES = np.fft.fftfreq(SIGNATURE_SIDE, 1 / SIGNATURE_SIDE).astype(np.float32)
_VERTICAL = np.repeat(_FREQUENCIES, SIGNATURE_SIDE)
_HORIZONTAL = np.tile(_FREQUENCIES, SIGNATURE_SIDE)
_SQUARED_RADIUS = _VERTICAL**2 + _HORIZONTAL**2


def match_images(images: InputProperties, is_query: np.ndarray, is_target: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Find, for each query, another image among the targets that nearly equals it.

    Args:
        images: The properties of all images, with their signatures.
        is_query: Whether a match is wanted for each image.
        is_target: Whether each image can be a match.

    Returns:
        The rows of the queries that have a match, in ascending order, and the row of the best match of each.
    """
    signatures = images.signatures
    assert signatures is not None
    # A flat image has no pattern by which it could be recognised.
    rows = np.flatnonzero(signatures.any(axis=1))
    if len(rows) < 2:
        return rows[:0], rows[:0]
    descriptors = np.concatenate([_describe_spectra(signatures[rows[chunk]]) for chunk in _chunks(len(rows))])
    queries, targets, spacings = _propose_pairs(descriptors, is_query[rows], is_target[rows])
    queries = rows[queries]
    targets = rows[targets]
    differences = np.zeros(len(queries))
    for chunk in _chunks(len(queries)):
        differences[chunk] = _measure_differences(signatures[queries[chunk]], signatures[targets[chunk]])
    tolerances = np.maximum(_MAX_DIFFERENCE_IN_SPACINGS * spacings, _MIN_TOLERANCE)
    matches = np.flatnonzero((differences <= tolerances) & _have_same_tint(images, queries, targets))
    matches = matches[np.argsort(differences[matches], kind="stable")]
    matched_queries, best = np.unique(queries[matches], return_index=True)
    return matched_queries, targets[matches[best]]


def _chunks(count: int) -> Iterator[slice]:
    return (slice(start, start + _CHUNK) for start in range(0, count, _CHUNK))


def _transform(signatures: np.ndarray) -> np.ndarray:
    """Return the Fourier coefficients of each signature, as one row."""
    thumbnails = signatures.reshape(-1, SIGNATURE_SIDE, SIGNATURE_SIDE).astype(np.float32)
    return np.asarray(scipy.fft.fft2(thumbnails).reshape(len(signatures), -1))


def _describe_spectra(signatures: np.ndarray) -> np.ndarray:
    """Return a unit vector for each image that hardly changes when the image is shifted or blurred."""
    # Magnitudes ignore a shift, and one half of them mirrors the other. A new border shows mostly on the axes.
    is_used = (_VERTICAL > 0) & (_HORIZONTAL != 0)
    radii = _SQUARED_RADIUS[is_used]
    magnitudes = np.abs(_transform(signatures)[:, is_used]) * np.sqrt(radii) + _TINY
    # Blurring multiplies the spectrum by a Gaussian. This divides by the one that best explains the spectrum's fall.
    is_low = radii < np.median(radii)
    fall = np.log(magnitudes[:, is_low].mean(axis=1) / magnitudes[:, ~is_low].mean(axis=1))
    magnitudes *= np.exp(fall[:, None] * radii / (radii[~is_low].mean() - radii[is_low].mean()))
    return np.asarray(magnitudes / np.linalg.norm(magnitudes, axis=1, keepdims=True))


def _propose_pairs(
    descriptors: np.ndarray, is_query: np.ndarray, is_target: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the queries, the targets and the spacings of the pairs that are close enough to be worth aligning."""
    count = len(descriptors)
    trees = _TREES if count > _LEAF_SIZE else 1
    nearest = np.zeros((trees, count), dtype=np.intp)
    similarities = np.full((trees, count), -np.inf, dtype=np.float32)
    spacing_similarities = np.zeros(count, dtype=np.float32)
    generator = np.random.default_rng(0)
    for tree in range(trees):
        for leaf in _split_into_leaves(descriptors, generator):
            queries = leaf[is_query[leaf]]
            products = descriptors[queries] @ descriptors[leaf].T
            rank = min(_SPACING_RANK + 1, len(leaf))
            at_rank = np.partition(products, -rank, axis=1)[:, -rank]
            spacing_similarities[queries] = np.maximum(spacing_similarities[queries], at_rank)
            products[np.arange(len(queries)), np.flatnonzero(is_query[leaf])] = -np.inf
            products += np.where(is_target[leaf], np.float32(0), np.float32(-np.inf))
            nearest[tree, queries] = leaf[products.argmax(axis=1)]
            similarities[tree, queries] = products.max(axis=1)
    spacings = _to_distances(spacing_similarities)
    is_close = _to_distances(similarities) <= np.maximum(_MAX_DISTANCE_IN_SPACINGS * spacings, _MIN_TOLERANCE)
    pairs = np.unique(np.nonzero(is_close)[1] * count + nearest[is_close])
    queries, targets = np.divmod(pairs, count)
    return queries, targets, spacings[queries]


def _to_distances(similarities: np.ndarray) -> np.ndarray:
    """Convert the dot products of unit vectors to their distances."""
    return np.asarray(np.sqrt(np.maximum(2 - 2 * similarities, 0)))


def _split_into_leaves(descriptors: np.ndarray, generator: np.random.Generator) -> list[np.ndarray]:
    """Halve the rows along a random direction, again and again, until the parts are small."""
    leaves = [np.arange(len(descriptors))]
    while len(leaves[0]) > _LEAF_SIZE:
        projections = descriptors @ generator.standard_normal(descriptors.shape[1], dtype=np.float32)
        halves = []
        for rows in leaves:
            middle = len(rows) // 2
            ordered = rows[np.argpartition(projections[rows], middle)]
            halves += [ordered[:middle], ordered[middle:]]
        leaves = halves
    return leaves


def _make_detail_filter() -> np.ndarray:
    """Return the matrix that removes an image's border from its Fourier coefficients, and stresses fine detail."""
    # A thin line at the edge has the same coefficient at every frequency, and a slope if it lies a little inside.
    border = np.stack([np.ones(SIGNATURE_SIDE), _FREQUENCIES], axis=1)
    without_border = np.eye(SIGNATURE_SIDE) - border @ np.linalg.pinv(border)
    return np.asarray(np.kron(without_border, without_border) * np.sqrt(_SQUARED_RADIUS), dtype=np.complex64)


def _measure_differences(first_signatures: np.ndarray, second_signatures: np.ndarray) -> np.ndarray:
    """Return the share of each pair's detail that no small shift, blur or change of contrast explains."""
    detail_filter = _make_detail_filter()
    first = _transform(first_signatures)
    second = _transform(second_signatures)
    first /= np.linalg.norm(first @ detail_filter, axis=1, keepdims=True) + _TINY
    second /= np.linalg.norm(second @ detail_filter, axis=1, keepdims=True) + _TINY
    # To first order, each change adds a multiple of the image with one of these factors on its coefficients.
    changes = np.stack([1j * _VERTICAL, 1j * _HORIZONTAL, _SQUARED_RADIUS, np.ones_like(_VERTICAL)])
    for _ in range(_ALIGNMENT_STEPS):
        changed = (first + second)[:, None] / 2 * changes
        # Viewing complex numbers as pairs of floats makes the least-squares amounts real.
        effects = (changed.reshape(-1, SIGNATURE_SIDE**2) @ detail_filter).reshape(changed.shape).view(np.float32)
        difference = ((first - second) @ detail_filter).view(np.float32)[:, None]
        gram = effects @ effects.swapaxes(1, 2)
        ridge = np.eye(len(changes)) * (_TINY + 1e-7 * gram.max(axis=(1, 2), keepdims=True))
        amounts = np.linalg.solve(gram + ridge, effects @ difference.swapaxes(1, 2)).astype(np.float32)
        second = second * np.exp(amounts[:, 0] * changes[0] + amounts[:, 1] * changes[1])
    return np.asarray(np.linalg.norm(difference - amounts.swapaxes(1, 2) @ effects, axis=(1, 2)))


def _have_same_tint(images: InputProperties, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Tell whether pairs agree in colour, which signatures lack. A red sign is no copy of a blue one."""
    agree = np.ones(len(first), dtype=bool)
    if "warmth" in images.columns:
        contrast = images.columns["contrast"]
        tolerances = _MAX_TINT_IN_CONTRASTS * np.maximum(contrast[first], contrast[second])
        for tint in (images.columns["warmth"], images.columns["greenness"]):
            agree &= np.abs(tint[first] - tint[second]) <= tolerances
    return agree
