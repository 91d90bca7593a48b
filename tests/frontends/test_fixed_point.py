"""`zenjit.hls4ml` against a reference in exact fractions. `test_hls4ml.py` holds it to hls4ml itself."""

import itertools

import numpy as np
import pytest

import zenjit as zj
from tests.frontends.fixed_point import OVERFLOWS, ROUNDINGS, Layer, Model, dense
from tests.frontends.fixed_point import FixedPrecisionType as Type
from tests.support import assert_same_bits
from zenjit.hls4ml import convert
from zenjit.hls4ml._fixed import Bounds, Fixed


@pytest.mark.parametrize("signed", [True, False])
def test_every_mode_on_floats_and_on_codes(signed):
    codes = np.arange(-150, 150)
    floats = np.concatenate([codes / 16, np.nextafter(codes / 8, 0), [1e-300, -1e-300, 2.0**45 + 1.25, -(2.0**70)]])
    overflows = [*((mode, 0) for mode in OVERFLOWS), ("WRAP", 1), ("WRAP", 3)]
    for rounding, overflow in itertools.product(ROUNDINGS, overflows):
        fixed, reference = Fixed(5, 2, signed, rounding, *overflow), Type(5, 3, signed, rounding, *overflow)
        assert (fixed.of_floats(floats) / 4).tolist() == [*map(reference, floats.tolist())], reference
        for source in Bounds(4, -150, 149), Bounds(1, 0, 149), Bounds(70, -150, 149):
            some = codes[codes >= source.low]
            got, bounds = fixed.cast(some, source), fixed.after_cast(source)
            assert (got / 4).tolist() == [*map(reference, (some / 2.0**source.fraction).tolist())], reference
            assert bounds.low <= got.min() and got.max() <= bounds.high


def pipeline(rng, first, second):
    return Model(
        Layer("Input", Type(16, 4, True, "RND", "SAT"), shape=[19]),
        dense(rng.normal(size=(19, 11)), rng.normal(size=11), Type(16, 3), first, Type(38, 13)),
        Layer("Activation", Type(16, 4, False, "RND_CONV", "SAT"), activation="relu"),
        dense(rng.normal(size=(11, 3)), rng.normal(size=3), Type(6, 2), second, Type(30, 7)),
    )


@pytest.mark.parametrize(
    ("first", "second", "products"),
    [(Type(38, 13), Type(22, 5), 2), (Type(16, 6), Type(26, 12, True, "RND", "SAT"), 0)],
    ids=["exact, the second wrapping", "rounding each product"],
)
def test_a_pipeline(rng, first, second, products):
    model, x = pipeline(rng, first, second), rng.normal(0, 4, (7, 19)).astype(np.float32)
    predict, wanted = convert(model), model.predict(x)
    with zj.profile() as calls:
        assert_same_bits(predict(x), wanted)
    assert len(np.unique(wanted)) == wanted.size
    assert [record.op for record in calls.records].count("linear") == products


def test_shapes_and_types_of_input(rng):
    predict = convert(Model(Layer("Input", Type(8, 4), shape=[2, 3])))
    assert predict(np.full((2, 3), 0.3)).tolist() == [0.25] * 6
    assert predict(np.zeros((0, 2, 3))).shape == (0, 6)
    with pytest.raises(ValueError, match=r"x has shape \(3, 4\); it must be \(2, 3\)"):
        predict(np.zeros((3, 4)))
    with pytest.raises(TypeError, match="float32 or float64"):
        predict(np.zeros((2, 3), int))
    with pytest.raises(TypeError, match="ModelGraph"):
        convert("model.h5")


def test_one_error_names_all_that_is_refused():
    ones, narrow = (np.ones((4, 4)), np.ones(4)), Type(8, 4)
    model = Model(
        Layer("Input", Type(17, 4), shape=[4]),
        dense(*ones, narrow, Type(40, 20), narrow),
        dense(*ones, Type(18, 4), Type(40, 20), narrow),
        dense(*ones, narrow, Type(3, 3, True, "TRN", "SAT"), narrow),
        Layer("Activation", narrow, activation="tanh"),
        Layer("Softmax", narrow),
        Layer("Activation", "half", activation="relu"),
        Layer("Activation", Type(70, 4), activation="linear"),
        backend="Quartus",
    )
    with pytest.raises(NotImplementedError) as caught:
        convert(model)
    wanted = [
        "backend is Quartus",
        "l1 (Dense): its input is fixed<17,4",
        "l2 (Dense): its weight is fixed<18,4",
        "l3 (Dense): its accumulator is fixed<3,3,TRN,SAT,0>, which can saturate",
        "l4 (Activation): tanh is not supported",
        "l5 (Softmax): Softmax is not supported",
        "l6 (Activation): its result is half",
        "l7 (Activation): its result is fixed<70,4",
    ]
    assert all(part in line for part, line in zip(wanted, str(caught.value).splitlines()[1:], strict=True))
