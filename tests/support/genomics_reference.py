"""The Custom Correlation Coefficient by its definition."""

import numpy as np


def _counts(codes, missing):
    table = np.array([[2, 0], [1, 1], [0, 0] if missing else [1, 1], [0, 2]])
    return table[codes].astype(np.float64)


def correlations(left, right, missing):
    a, b = _counts(left, missing), _counts(right, missing)
    tally = np.einsum("ifa,jfb->ijab", a, b, optimize=True)
    share_a, share_b = (1 - 2 / 3 * c.sum(1) / np.maximum(c.sum((1, 2)), 1)[:, None] for c in (a, b))
    metric = 4.5 * tally / np.maximum(tally.sum((2, 3), keepdims=True), 1)
    return tally.astype(np.int32), metric * share_a[:, None, :, None] * share_b[None, :, None, :]


def packed(codes):
    padded = np.pad(codes, [(0, 0), (0, -codes.shape[1] % 4)], constant_values=3)  # spare bits must not count
    return (padded.reshape(len(codes), padded.shape[1] // 4, 4) << [0, 2, 4, 6]).sum(-1).astype(np.uint8)


def hits(metric, threshold, upper):
    """(i, j, a, b, ccc) of each entry at or above the threshold, in order."""
    places = np.argwhere(metric >= threshold).tolist()
    return [(*place, metric[tuple(place)]) for place in places if place[0] < place[1] or not upper]
