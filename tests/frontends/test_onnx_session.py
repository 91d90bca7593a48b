"""The session's interface, and what it refuses."""

import gc
import pickle
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("onnx")

import onnx

from tests.support.onnx_models import Builder
from zenjit.onnx import InferenceSession, UnsupportedModelError

WEIGHT = np.arange(100, dtype=np.float32)


def adder():
    b = Builder()
    return b.model(b.Add(b.input(np.ones((2, 100), np.float32), ["n", 100]), WEIGHT)), b.feed


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=Path(__file__).parents[2])


def test_onnx_is_an_extra():
    result = python(
        "import sys, zenjit; assert 'onnx' not in sys.modules; sys.modules['onnx'] = None; import zenjit.onnx"
    )
    assert "pip install 'zenjit[onnx]'" in result.stderr.splitlines()[-1]


def test_sources_and_descriptions(tmp_path):
    model, feed = adder()
    before = model.SerializeToString()
    onnx.save(model, tmp_path / "m.onnx")
    for source in (model, before, tmp_path / "m.onnx", str(tmp_path / "m.onnx")):
        session = InferenceSession(source, providers=["CUDAExecutionProvider", "CPUExecutionProvider"])
        np.testing.assert_array_equal(session.run(None, feed)[0], feed["x0"] + WEIGHT)
    assert model.SerializeToString() == before
    assert session.get_inputs() == [("x0", "tensor(float)", ["n", 100])]
    assert session.get_outputs()[0][1:] == ("tensor(float)", ["n", 100])
    with pytest.raises(ValueError, match="must include 'CPUExecutionProvider'"):
        InferenceSession(model, providers=["CUDAExecutionProvider"])
    with pytest.raises(ValueError, match="sess_options must be None"):
        InferenceSession(model, object())
    with pytest.raises(TypeError, match="path_or_model must be"):
        InferenceSession(3)
    with pytest.raises(FileNotFoundError):
        InferenceSession(tmp_path / "none.onnx")


def test_results_are_the_callers_own():
    b = Builder()
    x = b.input(b.normal(2, 3))
    y = b.Neg(x)
    names = [x, b.Reshape(x, [6]), b.Transpose(y), y, b.Identity(y), b.Abs(WEIGHT), b.constant(WEIGHT), b.Size(x)]
    session, given = InferenceSession(b.model(*names)), b.feed["x0"].copy()
    first = session.run(None, b.feed)
    expected = [result.copy() for result in first]
    for i, result in enumerate(first):
        assert type(result) is np.ndarray and result.flags.c_contiguous
        np.testing.assert_array_equal(result, expected[i])
        result[...] = 99
    np.testing.assert_array_equal(b.feed["x0"], given)
    np.testing.assert_equal(session.run(names[::-1], b.feed), expected[::-1])
    np.testing.assert_equal(session.run([y], b.feed), [-given])


def peak_bytes(b, y):
    InferenceSession(b.model(y)).run(None, b.feed)  # compiles the kernels
    session = InferenceSession(b.model(y))
    tracemalloc.start()
    try:
        session.run(None, b.feed)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_tensor_is_freed_after_its_last_reader():
    b = Builder()
    x = b.input(b.normal(1 << 18))
    for _ in range(10):
        x = b.Max(b.Neg(x), x)
    assert peak_bytes(b, x) < 3.5 * (1 << 20)


def test_shape_operators_are_views():
    b = Builder()
    x = b.Split(b.Transpose(b.Reshape(b.input(b.normal(1 << 18)), [512, 512])), outputs=2, num_outputs=2)[1]
    assert peak_bytes(b, b.Gather(b.Slice(b.Slice(x, [1], [200]), [7], [9], [1]), [0])) < 1 << 16


def test_threads_share_a_session_and_sizes_may_vary():
    session = InferenceSession(adder()[0])
    inputs = [np.full((n % 5, 100), n, np.float32) for n in range(60)]
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda x: session.run(None, {"x0": x})[0], inputs))
    np.testing.assert_equal(results, [x + WEIGHT for x in inputs])


def test_nodes_in_any_order_and_local_functions():
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 17, "mine": 1]>
        g (int64[N] x) => (int64[N] z) { z = Neg(y)  y = mine.Twice(x) }
        <domain: "mine", opset_import: ["": 17]> Twice (a) => (b) { b = Add(a, a) }""")
    assert InferenceSession(model).run(None, {"x": [1, 2]})[0].tolist() == [-2, -4]


def test_one_list_of_all_that_is_unsupported():
    b = Builder()
    x = b.input(b.normal(1, 2, 8))
    outputs = [
        b.Relu(b.Det(b.input(b.normal(2, 2)))),
        b.Conv(b.input(b.normal(1, 2, 4, 4, 4)), b.normal(2, 2, 3, 3, 3)),
        b.Softmax(x, temperature=2.0),
        b.Relu(x, domain="mine"),
        b.Cast(x, to=onnx.TensorProto.STRING),
        b.MatMulNBits(x, WEIGHT, WEIGHT, "", WEIGHT, domain="com.microsoft", K=8, N=8, bits=2, block_size=16),
    ]
    with pytest.raises(UnsupportedModelError) as caught:
        InferenceSession(b.model(*outputs))
    assert [reason.split(" ", 2)[2] for reason in caught.value.reasons] == [
        "(Det): the operator is not supported",
        "(Conv): not supported: 3-D",
        "(Softmax): attribute temperature is not supported",
        "(mine.Relu): the operator is not supported",
        "(Cast): type string is not supported",
        "(com.microsoft.MatMulNBits): not supported: `bits` other than 4, 8; not supported: `g_idx`",
    ]
    assert "node 'Det_t0'" in str(caught.value) == str(pickle.loads(pickle.dumps(caught.value)))


@pytest.mark.parametrize(("opset", "message"), [(6, "needs 7 or later"), (99, "the newest known")])
def test_opsets_out_of_range(opset, message):
    model, _ = adder()
    model.opset_import[0].version = opset
    with pytest.raises(UnsupportedModelError, match=message):
        InferenceSession(model)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Neg(nothing)", "reads 'nothing', which nothing defines"),
        ("y = Neg(z)  z = Neg(y)", "cycle"),
        ("y = Neg(x)  y = Abs(x)", "already has a value"),
        ("z = Neg(x)", "nothing defines its output 'y'"),
        ("y = Add(x)", "input size"),
        ("y = Concat(x, x)", "axis"),
        ("y = MatMul(x, x)", "MatMul"),
        ("n = Size(x)  y = Add(x, n)", "int64"),
        ("y = Shape(x)", "declared as FLOAT, but it is INT64"),
    ],
)
def test_invalid_graphs(body, message):
    model = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["": 17]> g (float[2,3] x) => (float[2,3] y) {{ {body} }}'
    )
    with pytest.raises(ValueError, match=f"not a valid ONNX model.*{message}"):
        InferenceSession(model)


def test_corrupt_files(tmp_path):
    model, _ = adder()
    whole = model.SerializeToString()
    model.graph.initializer[0].raw_data = bytes(40)
    for content in (b"", b"version https://git-lfs", whole[: len(whole) // 2], model.SerializeToString()):
        (tmp_path / "m.onnx").write_bytes(content)
        with pytest.raises(ValueError, match=r"m\.onnx is not a valid ONNX model"):
            InferenceSession(tmp_path / "m.onnx")


def test_any_damaged_byte_gives_a_value_error_or_a_model(rng):
    b = Builder()
    x = b.Transpose(b.Reshape(b.input(np.ones((2, 3), np.int64)), [3, 2]), perm=[1, 0])
    whole, refused = b.model(b.Concat(x, b.Neg(x), axis=1)).SerializeToString(), 0
    for position in range(len(whole)):
        for value in (whole[position] ^ 1, *rng.integers(0, 256, 3)):
            try:
                InferenceSession(whole[:position] + bytes([value]) + whole[position + 1 :]).run(None, b.feed)
            except ValueError:
                refused += 1
            except TypeError as error:
                assert "but the model takes" in str(error)
    assert refused > len(whole)


def external(folder, location, **entries):
    model, feed = adder()
    tensor = model.graph.initializer[0]
    tensor.ClearField("raw_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=str(value))
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    return lambda path=folder / "m.onnx": InferenceSession(path).run(None, feed)[0][0] - 1


def test_external_data_comes_from_the_models_folder(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    (blobs / "sub").mkdir(parents=True)
    (blobs / "sub" / "w").write_bytes(bytes(8) + WEIGHT.tobytes() + bytes(4))
    run = external(blobs, "sub/w", offset=8, length=400)
    np.testing.assert_array_equal(run(), WEIGHT)
    (snapshot / "sub").mkdir(parents=True)  # as in Hugging Face's cache
    for name in ("m.onnx", "sub/w"):
        (snapshot / name).symlink_to(blobs / name)
    np.testing.assert_array_equal(run(snapshot / "m.onnx"), WEIGHT)


def test_external_data_from_anywhere_else_is_refused(tmp_path, monkeypatch):
    folder, outside = tmp_path / "model", tmp_path / "model2"
    for place in (folder, outside):
        place.mkdir()
        (place / "w").write_bytes(WEIGHT.tobytes())
    (folder / "link").symlink_to(outside / "w")
    (folder / "linked").symlink_to(outside)
    (folder / "loop").symlink_to(folder / "loop")
    for location, entries, message in [
        ("../model2/w", {}, "stay inside"),
        ("linked/../model2/w", {}, "stay inside"),
        (outside / "w", {}, "must be relative"),
        ("link", {}, "leads outside"),
        ("linked/w", {}, "leads outside"),
        ("loop", {}, "no such file"),
        ("missing", {}, "no such file"),
        ("", {}, "no such file"),
        ("w", {"offset": 8, "length": 400}, "the file has 400 bytes"),
        ("w", {"offset": -4}, "the file has 400 bytes"),
        ("w", {"length": 40}, "corrupt"),
        ("w", {"length": "all"}, "corrupt"),
    ]:
        with pytest.raises(ValueError, match=message):
            external(folder, location, **entries)()
    monkeypatch.chdir(folder)
    with pytest.raises(ValueError, match="in memory has no folder"):
        external(folder, "w")((folder / "m.onnx").read_bytes())


def test_external_data_in_an_attribute_is_held_to_the_folder_too(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "w").write_bytes(bytes(4))
    tensor = onnx.TensorProto(dims=[1], data_type=1, data_location=onnx.TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value="../w")
    for node in (lambda b: b.Constant(value=tensor), lambda b: b.ConstantOfShape([2], value=tensor)):
        b = Builder()
        (tmp_path / "model" / "m.onnx").write_bytes(b.model(node(b)).SerializeToString())
        with pytest.raises(ValueError, match="stay inside"):
            InferenceSession(tmp_path / "model" / "m.onnx")


def test_wrong_feeds():
    model, feed = adder()
    session, x = InferenceSession(model), feed["x0"]
    for names, given, kind, message in [
        (None, {}, ValueError, r"lacks \['x0'\]"),
        (None, {"x0": x, "y": x}, ValueError, r"has the unknown \['y'\]; the model's inputs are \['x0'\]"),
        (None, [x], TypeError, "must be a dict"),
        (None, {"x0": x.astype(float)}, TypeError, "'x0' has dtype float64, but the model takes float32"),
        (None, {"x0": None}, TypeError, "'x0' has dtype object"),
        (None, {"x0": np.ma.array(x)}, TypeError, "masked"),
        (None, {"x0": x[:, :99]}, ValueError, r"'x0' has shape \(2, 99\), but the model takes \['n', 100\]"),
        (None, {"x0": x[0]}, ValueError, r"has shape \(100,\)"),
        (["z"], feed, ValueError, r"output_names has \['z'\]"),
        ("t0", feed, TypeError, "list of names"),
    ]:
        with pytest.raises(kind, match=message):
            session.run(names, given)
    for given in (x.tolist(), x.astype(">f4"), np.asfortranarray(x)):
        np.testing.assert_array_equal(session.run(None, {"x0": given})[0], x + WEIGHT)


def test_a_fault_in_a_run_names_the_node():
    b = Builder()
    session = InferenceSession(b.model(b.Gather(WEIGHT, b.input(np.array([3])))))
    with pytest.raises(ValueError, match=r"node 'Gather_t0' \(Gather\): index 100 is out of bounds"):
        session.run(None, {"x0": [100]})
    with pytest.raises(TypeError, match="the model takes int64"):
        session.run(None, {"x0": [1.5]})
    assert session.run(None, {"x0": [-1]})[0].tolist() == [99]


def test_shapes_that_come_from_values():
    b = Builder()
    x, count = b.input(np.arange(12.0)), b.input(np.array([3]))
    rows = b.Reshape(x, b.Concat(count, [-1], axis=0))
    end = b.Cast(b.ReduceMin(b.Gather(rows, np.int64(1))), to=onnx.TensorProto.INT64)  # which needs the first shape
    session = InferenceSession(b.model(b.Slice(x, [0], end)))
    assert session.steps() == ["Concat", "Reshape", "Gather", "ReduceMin", "Cast", "Slice"]
    for count, shift in [(3, 0), (2, 0), (3, 1), (3, 0)]:
        x = np.arange(12.0) + shift
        assert session.run(None, {"x0": x, "x1": [count]})[0].tolist() == x[: 12 // count + shift].tolist()
    with pytest.raises(ValueError, match=r"\(Reshape\): cannot reshape"):
        session.run(None, {"x0": x, "x1": [5]})


def test_steps_need_no_sizes():
    b = Builder()
    x = b.input(b.normal(2, 16), ["n", 16])
    assert InferenceSession(b.model(b.Relu(b.MatMul(x, b.normal(16, 16))))).steps() == ["MatMul+Relu"]


def test_a_growing_input_leaves_a_bounded_trail(monkeypatch):
    monkeypatch.setattr("zenjit._graph.jitted._MAX_TRACES", 2)
    b = Builder()
    x = b.input(np.ones(1, np.float32), ["n"])
    ramp = b.Cast(b.Range(np.int64(0), b.Size(x), np.int64(1)), to=onnx.TensorProto.FLOAT)
    session, size = InferenceSession(b.model(b.Add(x, ramp))), 1 << 15
    session.run(None, {"x0": np.ones(size, np.float32)})
    tracemalloc.start()
    try:
        for n in range(size, size + 30):
            assert session.run(None, {"x0": np.ones(n, np.float32)})[0][-1] == n
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < 10 * 4 * size
    finally:
        tracemalloc.stop()


def test_a_scale_of_zero_in_a_run_names_the_node():
    b = Builder()
    session = InferenceSession(b.model(b.QuantizeLinear(WEIGHT, b.input(np.ones((), np.float32)))))
    with pytest.raises(ValueError, match=r"\(QuantizeLinear\): scale must be finite and not zero, got 0"):
        session.run(None, {"x0": 0.0})
    assert session.run(None, {"x0": 1.0})[0].tolist() == WEIGHT.tolist()
