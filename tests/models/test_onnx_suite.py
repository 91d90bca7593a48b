"""Every node case of the `onnx` package either passes or is refused at load."""

import re

from tests.frontends.test_onnx_backend import WRAPPED, all_cases, compare
from zenjit.onnx import Backend, UnsupportedModelError

# Its expected values round each step to float16. Fused attention does not, and is two places away from them.
RTOL = {"test_attention_4d_causal_fp16_expanded": 2e-3}
# Their nodes take the logarithm of a sum that rounds to 1, but they expect the unrounded one's, with no tolerance.
ROUNDED_SUMS = r"test_logsoftmax_small_log_probability_.*_expanded.*"


def test_whole_suite():
    passed, failures = 0, []
    for case, model in all_cases():
        if re.fullmatch(WRAPPED, case.name.removeprefix("test_")):
            continue
        try:
            prepared = Backend.prepare(model)
        except UnsupportedModelError:
            continue
        try:
            atol = 1e-7 if re.fullmatch(ROUNDED_SUMS, case.name) else case.atol
            compare(case, prepared, RTOL.get(case.name, case.rtol), atol)
            passed += 1
        except (AssertionError, ValueError) as error:
            failures.append(f"{case.name}: {error}")
    assert not failures, "\n".join(failures)
    assert passed >= 1600 * len(all_cases()) // 2228  # that many of onnx 1.24's
