"""Finding axes in which two formulas' loops can both be written."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

Sizes = tuple[int, ...]


class Embedding(NamedTuple):
    """For each common axis, one of a formula's own and the steps along that, which are 0 if it has no such axis."""

    axes: tuple[tuple[int, int], ...]

    def strides(self, own: Sizes) -> Sizes:
        return tuple([own[axis] * steps if steps else 0 for axis, steps in self.axes])

    def parts(self, own: Sizes) -> Sizes:
        """The common axes that make up these, in the order in which the formula counts through them."""
        found = sorted((axis, -steps, n) for n, (axis, steps) in enumerate(self.axes) if steps and axis in own)
        return tuple(n for _, _, n in found)


class Common(NamedTuple):
    shape: Sizes
    first: Embedding
    second: Embedding


@lru_cache(maxsize=1024)  # a model's layers repeat a few dozen
def common(shape: Sizes, strides: Sizes, other_shape: Sizes, other_strides: Sizes) -> Common | None:
    """Axes along which two views pick the same elements. Neither has an axis of size 1.

    Axes are split where a reshape did. Those along which the views repeat are paired, or else only one may have any.
    """
    mine, theirs = (
        [(axis, sizes[axis], 1) for axis in sorted(range(len(sizes)), key=lambda a: -abs(steps[a])) if steps[axis]]
        for sizes, steps in ((shape, strides), (other_shape, other_strides))
    )
    found: list[tuple[tuple[int, int], tuple[int, int], int]] = []
    while mine and theirs:
        (a, size, steps), (b, other_size, other_steps) = mine.pop(), theirs.pop()
        part = min(size, other_size)
        if strides[a] * steps != other_strides[b] * other_steps or size % part or other_size % part:
            return None
        found.append(((a, steps), (b, other_steps), part))
        mine += [(a, size // part, steps * part)] * (size > part)
        theirs += [(b, other_size // part, other_steps * part)] * (other_size > part)
    if mine or theirs:
        return None
    idle, other_idle = ([axis for axis, step in enumerate(steps) if not step] for steps in (strides, other_strides))
    if idle and other_idle:
        if [shape[a] for a in idle] != [other_shape[b] for b in other_idle]:
            return None
        found += [((a, 1), (b, 1), shape[a]) for a, b in zip(idle, other_idle, strict=True)]
    else:
        found += [((a, 1), (0, 0), shape[a]) for a in idle]
        found += [((len(shape), 0), (b, 1), other_shape[b]) for b in other_idle]
    found.sort(key=lambda axis: (axis[0][0], -axis[0][1]))
    first, second, sizes = (tuple(axis[n] for axis in found) for n in range(3))
    return Common(sizes, Embedding(first), Embedding(second))  # type: ignore[arg-type]
