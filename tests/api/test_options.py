import asyncio
import threading

import pytest

import zenjit as zj
from tests.support import run_python
from tests.support.internals import tier


def test_a_block_changes_options_for_its_own_thread_only():
    before, seen = zj.get_options(), []
    with zj.options(threads=5, isa="generic"), zj.options(precision="bfloat16"):
        assert zj.get_options() == before | {"threads": 5, "isa": "generic", "precision": "bf16"}
        thread = threading.Thread(target=lambda: seen.append(zj.get_options()))
        thread.start()
        thread.join()
    assert seen == [before] == [zj.get_options()]


def test_tasks_do_not_see_each_other():
    async def threads_after_a_pause(threads):
        with zj.options(threads=threads):
            await asyncio.sleep(0.01)
            return zj.get_options()["threads"]

    async def both():
        return await asyncio.gather(threads_after_a_pause(3), threads_after_a_pause(4))

    assert asyncio.run(both()) == [3, 4]


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"isa": "sse9"}, ValueError, "'sse9', which is no ISA tier; available: generic"),
        ({"isa": 2}, TypeError, "isa must be a string"),
        ({"threads": 0}, ValueError, "threads must be at least 1"),
        ({"threads": 1.5}, TypeError, "threads must be an integer"),
        ({"weight_cache_bytes": -1}, ValueError, "weight_cache_bytes"),
        ({"verbose": "no"}, TypeError, "verbose must be True or False"),
        ({"thread": 1}, TypeError, "'thread' is not an option"),
    ],
)
def test_bad_options(changes, error, words):
    with pytest.raises(error, match=words):
        zj.options(**changes)


def test_numbas_target_narrows_the_tiers():
    script = """
        print(zj.available_isas())
        zj.set_options(isa="avx2")
    """
    done = run_python(script, check=False, NUMBA_CPU_NAME="generic")
    assert done.stdout == "['generic']\n" and "'avx2', which this CPU or Numba's target lacks" in done.stderr


def test_the_fp16_kernels_need_the_tier_and_the_option():
    for name, native, expected in [
        ("avx512_fp16", True, True),
        ("avx512_fp16", False, False),
        ("avx512_bf16", True, False),
    ]:
        with zj.options(isa=tier(name), native_f16=native):
            assert zj.can_use_f16_fma_kernel() is expected is zj.cpu_info().f16_fma
