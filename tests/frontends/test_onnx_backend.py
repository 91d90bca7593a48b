"""The `onnx` package's own node tests, a few for each supported operator. tests/models runs them all."""

import copy
import re
import warnings
from functools import cache
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("onnx")

import onnx
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

from zenjit.onnx import Backend, UnsupportedModelError
from zenjit.onnx._support import NEWEST_OPSET, support_table
from zenjit.onnx._table import LOWERINGS

# The cases that must be refused at load, and the reason that the error must give.
REFUSED = {
    r"(average|max)pool_3d_.*|lppool_3d_.*": "3-D",
    r"convtranspose_3d": "3-D",
    r"(average|lp)pool_[12]d_dilations.*": "dilation",
    r"scatter(nd|_elements)_mean.*": "`reduction` other than",
    r"maxpool_with_argmax_.*": "the `Indices` output",
    r"batchnorm_.*_training_mode": "training",
    r"training_dropout.*": "`training_mode` that is not a constant false",
    r"cast(like)?_.*FLOAT8E4M3FNUZ.*": "type float8_e4m3fnuz",
    r"cast(like)?_.*FLOAT8E5M2FNUZ.*": "type float8_e5m2fnuz",
    r"cast_e8m0_.*": "type float8_e8m0fnu",
    r"(cast(like)?_.*UINT2.*|(de)?quantizelinear_uint2)": "type uint2",
    r"(cast(like)?_(.*_)?INT2.*|(de)?quantizelinear_int2)": "type int2",
    r"equal_string.*": "type string",
    r"identity_(sequence|opt)": "it is not a tensor",
    r"if_(seq|opt)": "the operator is not supported",
}
# Before onnx 1.22, these expect a sum to wrap around where the operator saturates.
WRAPPED = r"qlinearmatmul_.D_int8_.*" if onnx.__version__.split(".") < ["1", "22"] else ""
SPACING = 8  # between the cases of an operator that run here, since most compile a kernel


@cache
def all_cases():
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        cases = load_model_tests(kind="node")
    return [(case, case.model or onnx.load(Path(case.model_dir, "model.onnx"))) for case in cases]


def cases_by_operator():
    found = {}
    for case, model in all_cases():
        # An "expanded" case is another operator's, written as the primitives that define it.
        if len(model.graph.node) == 1 and "_expanded" not in case.name:
            found.setdefault(model.graph.node[0].op_type, []).append((case, model))
    return found


def data_sets(case):
    def stored(folder, kind):
        return [onnx.load_tensor(file) for file in sorted(folder.glob(f"{kind}_*.pb"))]

    folders = Path(case.model_dir).glob("test_data_set_*") if case.model_dir else ()
    for pair in case.data_sets or [(stored(folder, "input"), stored(folder, "output")) for folder in folders]:
        yield [
            [onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x) for x in side]
            for side in pair
        ]


def with_defaults(model):
    """The same model, with each attribute that has a default written out."""
    model = copy.deepcopy(model)
    (node,), opset = model.graph.node, max(entry.version for entry in model.opset_import)
    given = {attribute.name for attribute in node.attribute}
    for name, attribute in onnx.defs.get_schema(node.op_type, opset).attributes.items():
        if attribute.default_value.name and name not in given:
            node.attribute.append(attribute.default_value)
    return model


def compare(case, prepared, rtol, atol):
    for inputs, expected in data_sets(case):
        results = prepared.run(inputs)
        assert [(y.dtype, y.shape) for y in results] == [(y.dtype, y.shape) for y in expected]
        Runner.assert_similar_outputs(expected, results, rtol, atol)


def check(case, model, runs):
    """Whether the case ran, as opposed to being rightly refused or passed over."""
    name = case.name.removeprefix("test_")
    reason = next((why for pattern, why in REFUSED.items() if re.fullmatch(pattern, name)), None)
    if max(entry.version for entry in model.opset_import) > NEWEST_OPSET:
        reason = "the newest known"
    if reason:
        with pytest.raises(UnsupportedModelError, match=re.escape(reason)):
            Backend.prepare(model)
        assert not Backend.is_compatible(model)
        return False
    if not runs or re.fullmatch(WRAPPED, name):
        return False
    for prepared in map(Backend.prepare, (model, with_defaults(model))):
        compare(case, prepared, case.rtol, case.atol)
    return True


@pytest.mark.slow
def test_node_cases():
    """One test, since the package takes seconds to generate its cases and each xdist worker would do so again."""
    pytest.importorskip("onnx", "1.24", reason="earlier releases expect other results in some cases")
    failures, unproven, cases = [], [], cases_by_operator()
    for op in filter(onnx.defs.has, LOWERINGS):
        ran, own = False, cases.get(op, [])
        for n, (case, model) in enumerate(own):
            try:
                ran |= check(case, model, runs=not ran or n % SPACING == 0)
            except (AssertionError, ValueError, pytest.fail.Exception) as error:
                failures.append(f"{case.name}: {error}")
        unproven += [] if ran else [op]
    assert not failures, "\n".join(failures)
    assert set(unproven) <= {"RandomNormal", "RandomNormalLike"}  # they have no cases


def test_run_node_and_run_model():
    node = onnx.helper.make_node("Sub", ["a", "b"], ["c"])
    result = Backend.run_node(node, [np.array([5, 7]), np.array([1, 2])])
    assert result["c"].tolist() == result[0].tolist() == [4, 5]
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]> g (int64[N] x) => (int64[N] y) { y = Neg(x) }'
    )
    for inputs in (np.array([3]), [np.array([3])], {"x": np.array([3])}):
        assert Backend.run_model(model, inputs)[0].tolist() == [-3]
    with pytest.raises(ValueError, match=r"inputs has 2 arrays.*\['x'\]"):
        Backend.run_model(model, [np.array([3])] * 2)
    with pytest.raises(ValueError, match="device must be 'CPU'"):
        Backend.prepare(model, "CUDA")
    assert issubclass(Backend, onnx.backend.base.Backend)
    assert Backend.is_compatible(model) and not Backend.supports_device("CUDA")


def test_the_docs_table_is_current():
    page = (Path(__file__).parents[2] / "docs" / "onnx.md").read_text()
    table = "\n".join(line for line in page.partition("## Operators")[2].splitlines() if line.startswith("|"))
    assert table == support_table(), "paste in the output of: python -m zenjit.onnx"
