"""Random graphs must give the same results with and without rewrites.

Each starts from patterns that the rewrites look for. Their operands broadcast in every way: they have lower and higher
ranks than the value, sizes of 1 where it has more, and more where it has 1.
"""

import math
import os

import numpy as np
import pytest

pytest.importorskip("onnx")

from onnx import numpy_helper

from tests.support.onnx_models import Builder
from zenjit.onnx import InferenceSession

THOROUGH = int(os.environ.get("ZENJIT_TEST_THOROUGH", "1"))


class RandomGraph(Builder):
    """Runs each node as it is added, in a model of its own with no constants, where there is nothing to rewrite."""

    def __init__(self, seed):
        super().__init__(21, seed)
        self.values = {}

    def __getattr__(self, op):
        add = super().__getattr__(op)

        def run(*inputs, outputs=1, **attributes):
            names = add(*inputs, outputs=outputs, **attributes)
            self.values |= self.feed | {t.name: numpy_helper.to_array(t) for t in self.initializers}
            alone = Builder(self.opset)
            operands = [name and alone.input(self.values[name]) for name in self.nodes[-1].input]
            results = getattr(alone, op)(*operands, outputs=outputs, **attributes)
            model = alone.model(*(results if outputs > 1 else [results]))
            self.values.update(zip(self.nodes[-1].output, InferenceSession(model).run(None, alone.feed), strict=True))
            return names

        return run

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def shape(self, name):
        return (self.feed | self.values)[name].shape

    def sizes(self, *ranks):
        return tuple(self.pick(1, 2, 3) for _ in range(self.pick(*ranks)))

    def near(self, shape):
        """A shape that broadcasts with this one, in either direction."""
        sizes = (*self.sizes(0, 0, 0, 1), *(self.pick(1, 1, 3) if n == 1 else self.pick(1, n, n) for n in shape))
        return sizes[self.pick(0, self.rng.integers(len(sizes) + 1)) :]

    def fed(self, value):
        """An input, whose sizes may be known only in a run."""
        return self.input(value, self.pick(None, [None] * value.ndim))

    def given(self, value):
        return self.pick(self.constant, self.constant, self.fed)(value)

    def operand(self, x):
        return self.given(self.normal(*self.near(self.shape(x))))

    def number(self, value):
        """Mostly the scalar that a pattern wants, and sometimes one of a high rank."""
        return np.full(self.pick(*[()] * 9, (1,), (1,) * 5), value, np.float32)

    def either(self, op, a, b):
        return getattr(self, op)(*self.pick((a, b), (b, a)))

    def codes(self, x, scale=0.03125):
        shape = self.pick((), (), (1,))
        encoding = np.full(shape, scale, np.float32), np.full(shape, self.pick(0, 5, -128), np.int8)
        return self.DequantizeLinear(self.QuantizeLinear(x, *encoding), *encoding)


def tail(g, x):
    """Nodes that can be post-ops. Few kinds keep down the kernels that their chains need."""
    kind = g.pick("Add", "Mul", "Sub", "Div", "PRelu", "Clip")
    if kind == "Clip":
        return g.Clip(x, *g.pick(("", 0.5), (-0.5,), (0.5, -0.5)))
    if kind == "PRelu":
        return g.PRelu(x, g.given(g.normal(*g.shape(x)[g.rng.integers(4) :])))
    if kind == "Div":
        return g.Div(x, g.given(np.asarray(abs(g.normal(*g.near(g.shape(x)))) + 1)))
    return g.either(kind, x, g.operand(x))


def product(g):
    batch, k = g.sizes(0, 0, 1, 2), g.pick(1, 4)
    left = g.pick((k,), *[(*batch, g.pick(0, 1, 1, 3, 3), k)] * 4)
    right = g.pick((k,), *[(*g.near(batch), k, g.pick(1, 5))] * 4)
    return tail(g, g.MatMul(g.fed(g.normal(*left)), g.given(g.normal(*right))))


def gemm(g):
    m, n, flip = g.pick(1, 3), g.pick(1, 5), g.pick(0, 1)
    bias = g.given(g.normal(*g.pick((), (1,), (n,), (m, 1), (m, n))))
    weight = g.given(g.normal(*(4, n)[:: -1 if flip else 1]))
    y = g.Gemm(g.fed(g.normal(m, 4)), weight, bias, transB=flip, beta=g.pick(1.0, 0.5))
    return g.either("Add", y, g.operand(y))


def convolution(g):
    x, channels = g.fed(g.normal(g.pick(1, 2), 2, g.pick(2, 4), g.pick(2, 3))), g.pick(1, 3)
    if g.pick(0, 1):
        x = g.Pad(x, [g.pick(0, 0, 1), 0, g.pick(0, 3), 1, 0, 0, 0, g.pick(-1, 0, 2)], g.pick(0.0, 0.0, 1.0))
    y = g.Conv(x, g.given(g.normal(channels, 2, 2, 2)), auto_pad=g.pick("NOTSET", "VALID", "SAME_LOWER"))
    if g.pick(0, 0, 1):
        scale, bias, mean, var = g.normal(4, channels)
        return g.BatchNormalization(y, scale, bias, mean * g.pick(1, 99), abs(var) + 0.5)
    return tail(g, y)


def activation(g):
    x = g.fed(g.normal(*g.sizes(0, 1, 2, 3)))
    if g.pick(0, 0, 1):
        return g.either("Mul", x, g.Sigmoid(x))
    factor = g.either("Add", g.Erf(g.Div(x, g.number(math.sqrt(2)))), g.number(1))
    return g.either("Mul", g.either("Mul", x, factor), g.number(0.5))


def norm(g, x=None):
    x = x or g.fed(g.normal(*g.sizes(1, 2, 3)))
    rank = len(g.shape(x))
    axes = g.pick([-1], [-1], [rank - 1], [0], list(range(rank)))
    x = g.pick(lambda: x, lambda: g.Sub(x, g.ReduceMean(x, axes)))()
    square = g.pick(lambda: g.Mul(x, x), lambda: g.Pow(x, g.number(2)))()
    y = g.Div(x, g.Sqrt(g.either("Add", g.ReduceMean(square, axes), g.number(0.01))))
    for op in g.pick(["Mul"], ["Add"], ["Mul", "Add"], ["Add", "Mul"]):
        y = g.either(op, y, g.operand(y))
    return y


def attention(g):
    batch, queries, keys = g.sizes(0, 1, 2, 2), g.pick(1, 3), g.pick(1, 2, 5)
    others = g.pick(batch, batch, g.near(batch))
    q = g.normal(*batch, queries, 4)
    q.flat[0] = g.pick(1, 1, 1, np.nan)
    scores = g.MatMul(g.either("Mul", g.fed(q), g.number(g.pick(0.5, -2))), g.given(g.normal(*others, 4, keys)))
    scores = g.Div(scores, g.number(3))
    if g.pick(0, 1, 1) and np.isfinite(q).all():
        mask = g.normal(*g.near(g.shape(scores)))
        scores = g.either("Add", scores, g.given(np.where(mask > 0, -np.inf, mask)))
    weights = g.Softmax(scores, axis=g.pick(-1, -1, -1, -2))
    if g.pick(0, 1):
        weights = g.Where(g.IsNaN(weights), g.number(0), weights)
    return g.MatMul(weights, g.given(g.normal(*others, g.shape(weights)[-1], 4)))


def quantized_product(g):
    n = g.pick(1, 5)
    codes = g.rng.integers(-7, 8, (*g.sizes(0, 0, 1), 4, n)).astype(np.int8)
    axis = g.pick(-1, -1, -2)
    scale = np.exp2(g.rng.integers(-4, 0, g.pick((), (1,), (codes.shape[axis],)))).astype(np.float32)
    x = g.codes(g.fed(g.normal(*g.pick((), (1,), (3,), (1, 2)), 4)))
    y = g.MatMul(x, g.DequantizeLinear(codes, scale, axis=axis))
    return g.either("Add", y, g.operand(y))


def dynamic_product(g):
    n = g.pick(1, 5)
    a, a_scale, a_zero = g.DynamicQuantizeLinear(g.fed(g.normal(*g.sizes(0, 1, 2), 4)), outputs=3)
    zero = g.rng.integers(-3, 4, g.pick((), (1,), (n,))).astype(np.int8)
    sums = g.Cast(g.MatMulInteger(a, g.rng.integers(-7, 8, (4, n)).astype(np.int8), a_zero, zero), to=1)
    scale = g.normal(*g.pick(zero.shape, zero.shape, g.near(g.shape(sums)))) * g.pick(1, 1, 1, 0)
    return g.either("Mul", sums, g.either("Mul", a_scale, scale))


def region(g):
    x = g.codes(g.fed(g.normal(*g.sizes(1, 2, 4))))
    y = g.pick(
        lambda: g.Relu(g.Add(x, g.codes(g.operand(x)))),
        lambda: g.Gather(g.Transpose(x), np.zeros(g.sizes(0, 1), np.int64)),
        lambda: norm(g, x),
    )()
    return g.codes(y, 0.0317)  # sums of the inputs' steps then lie on no boundary between two codes


def reshape(g):
    x = g.fed(g.normal(*g.sizes(2, 3)))
    size = g.Unsqueeze(g.Gather(g.Shape(x), np.int64(g.pick(0, 1, -1))), [0])
    return g.Reshape(x, g.Concat(*g.pick((size, [-1]), ([-1], size)), axis=0))


# How many graphs each gets. Quantized products get few, since most of their forms need a kernel of their own.
PATTERNS = {product: 60, gemm: 20, convolution: 100, activation: 30, norm: 100, attention: 60, region: 60, reshape: 20}
PATTERNS |= {quantized_product: 15, dynamic_product: 15}


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.slow
def test_rewrites_keep_the_results(pattern):
    for seed in range(PATTERNS[pattern] * THOROUGH):
        g = RandomGraph(seed)
        last = pattern(g)
        # A value that something else reads must survive the fusion around it.
        outputs = [last, *g.pick([], [], [g.pick(*g.nodes).output[0]])]
        for name, result in zip(outputs, InferenceSession(g.model(*outputs)).run(None, g.feed), strict=True):
            expected = g.values[name]
            size = abs(expected[np.isfinite(expected)]).max(initial=1) if expected.dtype.kind == "f" else 0
            np.testing.assert_allclose(result, expected, rtol=0, atol=3e-6 * size, err_msg=f"seed {seed}", strict=True)
