"""Tell which inputs equal, or nearly equal, each other or an input of another data set."""

import numpy as np
from scipy.sparse import coo_matrix
from scipy.sparse.csgraph import connected_components

from nncov.data.properties import InputProperties
from nncov.diagnosis.similar_images import match_images

NO_COPY = -1

# Each round links an image to its best match alone, so many copies of one image need several rounds to meet.
_MAX_ROUNDS = 5


def group_copies(properties: InputProperties | None, hashes: np.ndarray) -> np.ndarray:
    """Return, for each input, the row of the first input that it equals or nearly equals. That may be its own row.

    Args:
        properties: The inputs' properties. Without them, or without their signatures, only exact copies are found.
        hashes: A hash of each input's content.

    Example:
        >>> group_copies(None, np.array([7, 8, 7], dtype=np.uint64)).tolist()
        [0, 1, 0]
    """
    if properties is None or properties.signatures is None:
        return _find_first_equal(hashes)
    if properties.kind != "image":
        return _find_first_equal(properties.signatures)
    first_copies = _find_first_equal(hashes)
    is_query = np.ones(len(hashes), dtype=bool)
    for _ in range(_MAX_ROUNDS):
        rows = _order_by_hash(hashes, first_copies)
        queries, matches = match_images(properties.take(rows), is_query[rows], np.ones(len(rows), dtype=bool))
        if not len(queries):
            break
        linked_groups = (first_copies[rows[queries]], first_copies[rows[matches]])
        links = coo_matrix((np.ones(len(queries)), linked_groups), shape=(len(hashes), len(hashes)))
        components = connected_components(links, directed=False)[1]
        first_copies = _find_first_equal(components[first_copies])
        is_query = np.isin(first_copies, first_copies[rows[queries]])
    return first_copies


def find_copies(
    properties: InputProperties | None,
    hashes: np.ndarray,
    other_properties: InputProperties | None,
    other_hashes: np.ndarray,
) -> np.ndarray:
    """Return, for each input, the row of a copy in another data set, or `NO_COPY`. An exact copy is preferred.

    Example:
        >>> find_copies(None, np.array([7, 8]), None, np.array([9, 7])).tolist()
        [1, -1]
    """
    copies = _look_up(hashes, other_hashes)
    if properties is None or other_properties is None or properties.kind != other_properties.kind:
        return copies
    if properties.signatures is None or other_properties.signatures is None:
        return copies
    if properties.kind != "image":
        return np.where(copies == NO_COPY, _look_up(properties.signatures, other_properties.signatures), copies)

    first_equal = _find_first_equal(hashes)
    rows = _order_by_hash(hashes, first_equal)
    rows = rows[copies[rows] == NO_COPY]
    other_rows = np.unique(other_hashes, return_index=True)[1]
    if len(rows) and len(other_rows):
        images = InputProperties.join([properties.take(rows), other_properties.take(other_rows)])
        is_query = np.arange(len(images)) < len(rows)
        queries, matches = match_images(images, is_query, ~is_query)
        copies[rows[queries]] = other_rows[matches - len(rows)]
    return np.asarray(copies[first_equal])


def _find_first_equal(keys: np.ndarray) -> np.ndarray:
    """Return, for each key, the position at which it first occurs."""
    _, first_rows, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return np.asarray(first_rows[inverse])


def _order_by_hash(hashes: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Choose one row of each group. Neither the choice nor the order depends on the order of the inputs."""
    order = np.argsort(hashes, kind="stable")
    return np.asarray(order[np.sort(np.unique(groups[order], return_index=True)[1])])


def _look_up(keys: np.ndarray, other_keys: np.ndarray) -> np.ndarray:
    """Return the first position of each key among `other_keys`, or `NO_COPY`."""
    positions = _find_first_equal(np.concatenate([other_keys, keys]))[len(other_keys) :]
    return np.where(positions < len(other_keys), positions, NO_COPY)
