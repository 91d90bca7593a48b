"""The fences that the tests of every operator rely on."""

import signal

import pytest

from tests.support import run_python


@pytest.mark.parametrize("operand", ["x", "plan.temporary((64,), 'float32')"])
def test_a_fence_stops_a_kernel_that_reads_one_element_too_many(operand):
    script = f"""
        import dataclasses, resource
        from tests.support.internals import fenced
        from zenjit._call import Operator, call
        from zenjit.dispatch.planners import elementwise

        def stray(plan, x):
            longer = dataclasses.replace({operand}, shape=(65,))
            elementwise.apply(plan, longer, plan.result((65,), "bfloat16"), "float32")

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        operator, x = Operator("stray", "x", stray), np.zeros(100, np.float32)[:64]
        print(call(operator, (), None, x).size, flush=True)
        with fenced("end"):
            call(operator, (), None, x)
    """
    done = run_python(script, check=False)
    assert (done.stdout, done.returncode) == ("65\n", -signal.SIGSEGV)
