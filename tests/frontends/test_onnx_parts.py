"""Models that are more than one plain program: shapes from data, branches, noise, and decoders' pasts."""

import numpy as np
import pytest

pytest.importorskip("onnx")

import onnx.parser
from onnx.reference import ReferenceEvaluator

import zenjit as zj
from zenjit.onnx import InferenceSession, UnsupportedModelError, _decoding


def parsed(text):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> g {text}')


def floats(*values):
    return np.array(values, np.float32)


def test_a_shape_from_data_splits_the_program_and_nothing_runs_twice():
    session = InferenceSession(
        parsed("""(float[N] x, float[N, N] w) => (float[M] y) <float zero = {0}> {
            h = MatMul(x, w)  positive = Greater(h, zero)  places = NonZero(positive)
            rows = Transpose(places)  y = GatherND(h, rows) }""")
    )
    for x in (floats(1, -2, 3), floats(-1, -2, -3), floats(4, 5, 6), floats(-1, 2, 3)):
        with zj.profile() as profile:
            (y,) = session.run(None, {"x": x, "w": np.eye(3, dtype=np.float32)})
        assert y.tolist() == x[x > 0].tolist()
        assert [record.op for record in profile.records].count("matmul") == 1


BRANCHES = """(float[N] x, bool c, int64[1] shape) => (float[] y) <float zero = {0}> {
    y = If(c) <
        then_branch = a () => (float[] t) { t = Reshape(x, shape) },
        else_branch = b () => (float[] t) {
            total = ReduceSum<keepdims = 0>(x)  negative = Less(total, zero)
            t = If(negative) <
                then_branch = c () => (float[] u) { u = INNER(x) },
                else_branch = d () => (float[] u) { places = NonZero(x)  u = Gather(x, places) }> }> }"""


def test_only_the_branch_that_is_taken_runs():
    session = InferenceSession(parsed(BRANCHES.replace("INNER", "Neg")))

    def run(x, c, size):
        return session.run(None, {"x": x, "c": np.array(c), "shape": np.array([size])})[0].tolist()

    assert run(floats(1, 0, 2), True, 3) == [1, 0, 2]
    assert run(floats(1, 0, 2), False, 7) == [[1, 2]]
    assert run(floats(1, 0, -2), False, 7) == [-1, 0, 2]
    with pytest.raises(ValueError, match=r"node 0.then.0 \(Reshape\)"):
        run(floats(1, 0, 2), True, 7)


def test_a_node_in_a_branch_is_refused_at_load():
    with pytest.raises(UnsupportedModelError) as caught:
        InferenceSession(parsed(BRANCHES.replace("INNER", "Det")))
    assert caught.value.reasons == ["node 0.else.2.then.0 (Det): the operator is not supported"]


def test_noise_is_normal_and_new_in_each_run():
    model = parsed("(float[N] x) => (float[N] y) { y = RandomNormalLike<mean = 3.0, scale = 2.0, seed = 1.0>(x) }")
    feed, session = {"x": np.zeros(200_000, np.float32)}, InferenceSession(model)
    first, second = ((session.run(None, feed)[0].astype(float) - 3) / 2 for _ in range(2))
    assert np.allclose([first.mean(), first.var(), (first**4).mean() / 3], [0, 1, 1], atol=0.03)
    assert abs(first @ second) / len(first) < 0.01 and abs(first[1:] @ first[:-1]) / len(first) < 0.01
    assert ((InferenceSession(model).run(None, feed)[0].astype(float) - 3) / 2 == first).all()


DECODER = """(float[1, S, 2] x, float[1, P, 2] past) => (float[1, S, 2] y, float[1, T, 2] present)
    <float[2, 2] w = {1, 2, -1, 0.5}, int64[1] window = {5}, int64[1] one = {1}, int64[1] far = {99}> {
    length = Shape<start = 1, end = 2>(past)  position = Cast<to = 1>(length)
    h = MatMul(x, w)  k = Div(h, position)  present = Concat<axis = 1>(past, k)
    kept = Min(length, window)  ones = ConstantOfShape<value = float[1] {1}>(kept)  count = ReduceSum(ones)
    keys = Transpose<perm = [0, 2, 1]>(present)  scores = MatMul(h, keys)  weights = Softmax(scores)
    mixed = MatMul(weights, present)  scaled = Mul(mixed, SCALE)  y = MatMul(scaled, w) }"""


@pytest.mark.parametrize("scale", ["count", "position"])
def test_one_trace_serves_a_past_that_grows(scale, monkeypatch):
    model, traces = parsed(DECODER.replace("SCALE", scale)), []
    trace = _decoding._Plan._trace
    monkeypatch.setattr(_decoding._Plan, "_trace", lambda *given: traces.append(1) or trace(*given))
    session, reference = InferenceSession(model), ReferenceEvaluator(model)
    xs = np.random.default_rng(0).standard_normal((9, 1, 1, 2), np.float32)
    # The plan is made while `count` stays at the window's size, and must notice that it is less for a short past.
    for length in (6, 7, 8, 2, 3):
        feed = {"x": xs[length], "past": xs[:length].reshape(1, -1, 2)}
        for result, expected in zip(session.run(None, feed), reference.run(None, feed), strict=True):
            np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-5)
    assert len(traces) == 1


def test_a_bad_past_does_not_cost_later_calls_their_one_trace(monkeypatch):
    model, traces = parsed(DECODER.replace("SCALE", "position").replace("[1, P, 2]", "[B, P, 2]")), []
    trace = _decoding._Plan._trace
    monkeypatch.setattr(_decoding._Plan, "_trace", lambda *given: traces.append(1) or trace(*given))
    session, x = InferenceSession(model), np.ones((1, 1, 2), np.float32)
    with pytest.raises(ValueError, match="Concat"):
        session.run(None, {"x": x, "past": np.ones((3, 6, 2), np.float32)})
    for length in (6, 7):
        session.run(None, {"x": x, "past": np.ones((1, length, 2), np.float32)})
    assert len(traces) == 1
