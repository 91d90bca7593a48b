"""The work behind a logged call, in a form that is the same for every library.

A problem's `shape` is what matches calls across logs, so it holds only what every library's log gives.
"""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple


def join(dims: Sequence[int]) -> str:
    return "x".join(map(str, dims))


class Product(NamedTuple):
    """`batch` products of [m, k] by [k, n], each with its own right operand."""

    batch: int
    m: int
    k: int
    n: int

    @classmethod
    def of(cls, a: Sequence[int], b: Sequence[int]) -> "Product":
        """The problem of `np.matmul` on these shapes. Batches that share one right operand are one taller product."""
        *a_batch, m, k = a if len(a) > 1 else (1, *a)
        *b_batch, inner, n = b if len(b) > 1 else (*b, 1)
        if k != inner:
            raise ValueError(f"inner sizes {k} and {inner} differ")
        rank = max(len(a_batch), len(b_batch))
        batch = prod(map(max, [1] * (rank - len(a_batch)) + a_batch, [1] * (rank - len(b_batch)) + b_batch))
        return cls(1, batch * m, k, n) if prod(b_batch) == 1 else cls(batch, m, k, n)

    @property
    def shape(self) -> str:
        batch = f"{self.batch}x" if self.batch != 1 else ""
        return f"{batch}{self.m}x{self.k}:{batch}{self.k}x{self.n}"

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.m * self.k * self.n


class Experts(NamedTuple):
    """`rows` rows in all, shared among `experts` [k, n] weights; with `n_down`, each then goes through a second one."""

    experts: int
    rows: int
    k: int
    n: int
    n_down: int = 0
    gated: bool = True  # the activation halves the width between the two products
    top_k: int = 1

    @property
    def k_down(self) -> int:
        return self.n // 2 if self.gated else self.n

    @property
    def shape(self) -> str:
        # Without the number of experts: ZenDNN logs those that fired, the others log all there are.
        return f"{self.rows}x{self.k}:{self.k}x{self.n}" + (f":{self.k_down}x{self.n_down}" if self.n_down else "")

    @property
    def flops(self) -> int:
        return 2 * self.rows * (self.k * self.n + self.k_down * self.n_down)


class Axis(NamedTuple):
    """One spatial axis of a convolution."""

    size: int
    out: int
    kernel: int
    stride: int = 1
    dilation: int = 1

    @classmethod
    def padded(cls, size: int, kernel: int, stride: int, dilation: int, padding: int) -> "Axis":
        return cls(size, (size + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1, kernel, stride, dilation)

    @property
    def padding(self) -> tuple[int, int]:
        """The least padding that gives `out` positions."""
        total = max(0, (self.out - 1) * self.stride + self.dilation * (self.kernel - 1) + 1 - self.size)
        return total - total // 2, total // 2

    def describe(self, name: str) -> str:
        dilation = f"d{name}{self.dilation - 1}" if self.dilation != 1 else ""  # oneDNN counts the gaps
        return f"i{name}{self.size}o{name}{self.out}k{name}{self.kernel}s{name}{self.stride}{dilation}"


class Convolution(NamedTuple):
    batch: int
    channels: int
    out_channels: int
    groups: int
    h: Axis
    w: Axis

    @property
    def shape(self) -> str:
        groups = f"g{self.groups}" if self.groups != 1 else ""
        channels = f"ic{self.channels}oc{self.out_channels}"
        return f"{groups}mb{self.batch}_{channels}_{self.h.describe('h')}_{self.w.describe('w')}"

    @property
    def flops(self) -> int:
        outputs = self.batch * self.h.out * self.w.out * self.out_channels
        return 2 * outputs * (self.channels // max(self.groups, 1)) * self.h.kernel * self.w.kernel


class Rows(NamedTuple):
    """A norm or a softmax over `width` values, `rows` times."""

    rows: int
    width: int

    @classmethod
    def of(cls, shape: Sequence[int], axes: int = 1) -> "Rows":
        """For an operator on the last `axes` axes."""
        return cls(prod(shape[:-axes]), prod(shape[-axes:]))

    @classmethod
    def along(cls, shape: Sequence[int], axis: int) -> "Rows":
        """For an operator along one axis."""
        others = list(shape)
        width = others.pop(axis)
        return cls(prod(others), width)

    @property
    def shape(self) -> str:
        return f"{self.rows}x{self.width}"

    @property
    def flops(self) -> int:
        return 0


Problem = Product | Experts | Convolution | Rows


def bags_shape(table: Sequence[int], ids: int, bags: int) -> str:
    return f"{join(table)}:ids{ids}:bags{bags}"


def attention_shape(query: Sequence[int], keys: int) -> str:
    """`query` is [..., heads, length, dim]."""
    return f"{join(query)}:kv{keys}"
