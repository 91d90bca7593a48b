"""What a case is made of: a source of choices, and the problem that it makes from them."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import zenjit as zj
from tests.support import FLOATS, assert_near, f64, layouts, normal, post_op_cases
from tests.support.quantization_reference import assert_encodes

# Each of these choices selects other kernels, which take a while to compile.
ASPECTS = ("isa", "type", "post_ops", "variant")
_LAYOUTS = ["fortran", "reversed", "every other", "padded", "misaligned", "field", "swapped"]
_capped = zj.post.custom(lambda v: 30 * zj.simd.tanh(v / 30))


def call(operator, keywords):
    leading = [keywords.pop(name) for name in ("subscripts", "0", "1") if name in keywords]  # einsum's, by position
    return operator(*leading, **keywords)


@dataclass
class Problem:
    operator: Callable
    arguments: dict
    check: Callable  # asserts that a result is right
    updated: str = ""  # the argument that the operator writes to

    def __post_init__(self):
        self.before = self.updated and self.arguments[self.updated].copy()

    @property
    def takes_out(self):
        return "out" in inspect.signature(self.operator).parameters

    def run(self, **changes):
        if self.updated:
            self.arguments[self.updated][...] = self.before
        return call(self.operator, self.arguments | changes)


class Source:
    """`pick(low, high)` gives an integer, ends included. Only the `varied` aspects leave their first option."""

    def __init__(self, pick, varied=(), *, least=0, shrink=1):
        self.pick, self.varied, self.least, self.shrink = pick, varied, least, shrink
        self.rng = np.random.default_rng(pick(0, 255))
        self.dtype = self.kind("type", *FLOATS)
        self.mixes_types = len(varied) > 1 and self.flag()

    @classmethod
    def seeded(cls, seed, **keywords):
        rng = np.random.default_rng(seed)
        return cls(lambda low, high: int(rng.integers(low, high + 1)), **keywords)

    def choice(self, *options):
        return options[self.pick(0, len(options) - 1)]

    def flag(self):
        return self.choice(False, True)

    def kind(self, aspect, *options):
        return self.choice(*options) if aspect in self.varied else options[0]

    def size(self, most, least=0):
        """Often tiny, and often next to a multiple of a vector's length."""
        least, most = max(least, self.least), max(most // self.shrink, least, 3)
        size = self.choice(
            lambda: self.pick(1, most),
            lambda: self.pick(1, most),
            lambda: self.pick(0, 9),
            lambda: 2 ** self.pick(2, most.bit_length() + 1) + self.pick(-1, 1),
        )()
        return max(least, min(size, most))

    def leading(self, rows=40, axes=3):
        """Up to this many axes, of which the last is the long one."""
        count = self.pick(0, axes)
        return (*(self.pick(1, 3) for _ in range(count - 1)), self.size(rows)) if count else ()

    def narrowed(self, shape):
        """A shape that broadcasts to this one."""
        return tuple(self.choice(n, n, 1) for n in shape[self.pick(0, len(shape)) :])

    def laid_out(self, array):
        name = self.choice(*[None] * 5, *_LAYOUTS)
        return layouts(array).get(name, array) if name and array.ndim else array

    def floats(self, shape, scale=1.0, dtype=None, *, writable=False):
        dtype = dtype or (self.choice(*FLOATS) if self.mixes_types else self.dtype)
        array = normal(self.rng, shape, dtype, scale)
        if array.size and array.ndim and not writable and self.pick(0, 11) == 11:
            return np.broadcast_to(array.take([0], self.pick(0, array.ndim - 1)), array.shape)
        return self.laid_out(array)

    def optional(self, shape):
        """A parameter that is usually given."""
        return self.kind("variant", lambda: self.floats(shape), lambda: None)()

    def result_type(self):
        return self.choice(None, *FLOATS) if self.mixes_types else None

    def post_ops(self, shape, required=False):
        """Keywords for a chain and its result type, and `check(actual, value before the chain, its terms, ulps)`."""
        chains = {} if required else {"none": ((), None)}
        if shape:
            chains |= post_op_cases(self.rng, shape)
        chains |= {"custom": (_capped, lambda x: 30 * np.tanh(x / 30)), "quantize": (zj.post.quantize(0.5, 3), None)}
        name = self.kind("post_ops", *chains)
        post_ops, formula = chains[name]

        def check(actual, before, terms, ulps=4):
            if name == "quantize":
                assert_encodes(actual, before, "int8", 0.5, 3, slack=0.1 + ulps * 2**-22 * terms)
            elif formula:
                after = formula(before)
                slope = 1.5 + abs(formula(before + 1) - after)
                assert_near(actual, after, ulps=ulps, scale=slope * (terms + 1))
            else:
                assert_near(actual, before, ulps=ulps, scale=terms)

        return {"post_ops": post_ops, "dtype": None if name == "quantize" else self.result_type()}, check


def arrays_in(item):
    if isinstance(item, zj.QuantizedArray):
        item = item.codes, item.scale, item.zero_point
    if isinstance(item, list | tuple):
        return [array for part in item for array in arrays_in(part)]
    return [item] if isinstance(item, np.ndarray) else []


def or_zero(array):
    return 0.0 if array is None else f64(array)


def or_one(array):
    return 1.0 if array is None else f64(array)
