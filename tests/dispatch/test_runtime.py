"""The pool after a fork, the table of plans and the code cache."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import zenjit as zj
from tests.support import THOROUGH, run_python
from zenjit import _call
from zenjit.dispatch.runtime import code_cache, pool
from zenjit.kernels import runtime


def test_a_forked_child_computes_with_workers_of_its_own():
    script = """
        import os, threading
        from zenjit.dispatch.runtime import pool
        from zenjit.kernels import runtime
        x = np.arange(1 << 20, dtype=np.float32)
        expected, stop = zj.apply(x, "tanh"), []
        busy = threading.Thread(target=lambda: [zj.apply(x, "tanh") for _ in iter(lambda: len(stop), 1)])
        busy.start()
        for _ in range(10):
            if not (child := os.fork()):
                os._exit(int(not (zj.apply(x, "tanh") == expected).all() or pool.state[runtime.WORKERS] != 2))
            assert os.waitpid(child, 0)[1] == 0
        stop.append(1)
    """
    run_python(script, ZENJIT_NUM_THREADS="3")


def test_a_child_forked_while_a_plan_is_assembled_can_plan():
    script = """
        import os, signal, threading
        from zenjit.dispatch.program import plans
        assemble, inside, forked = plans.assemble, threading.Event(), threading.Event()
        plans.assemble = lambda *arguments: (inside.set(), forked.wait(), assemble(*arguments))[2]
        threading.Thread(target=zj.apply, args=(np.float32([1]), "relu")).start()
        inside.wait()
        if not (child := os.fork()):
            signal.alarm(60)
            plans.assemble = assemble
            os._exit(int(zj.apply(np.float32([-1, 2]), "relu").tolist() != [0, 2]))
        forked.set()
        assert os.waitpid(child, 0)[1] == 0
    """
    run_python(script)


@pytest.mark.parametrize("threads", [2, 3, 5, 9, 17, 64] if THOROUGH else [19])
def test_each_task_runs_once_and_within_its_phase(threads):
    script = f"""
        import runpy, sys
        sys.argv[1:] = ["{1 + 10 * THOROUGH}", "{threads}"]
        runpy.run_module("tests.dispatch.joins", None, "__main__", True)
    """
    assert f"on {threads} threads" in run_python(script).stdout


def test_idle_threads_are_told_of_the_next_weight():
    x, weight = np.ones((1, 512), np.float32), zj.prepack(np.ones((512, 512), np.float32))
    with zj.options(threads=2):
        product = zj.jit(lambda rows: zj.linear(zj.apply(rows, "tanh")[:1], weight))
        product(np.tile(x, (512, 1)))
    (compiled,) = product._traces.values()
    first, second = compiled.program.steps
    compiled.program.run_step(0, pool.large_workspace(compiled.program.workspace_bytes), np.tile(x, (512, 1)), x)
    start, task_bytes, tasks, team = pool.state[runtime.AHEAD :][:4]
    (pack,) = (place[0].array for place in second.places if place and place[0].array is not None)
    assert first.plan.threads == team == 2 and start == pack.ctypes.data
    assert (tasks - 1) * task_bytes < pack.nbytes <= tasks * task_bytes


def test_new_sizes_compile_nothing_and_the_plans_stay_bounded(monkeypatch):
    monkeypatch.setattr(_call, "_MAX_PLANS", 40)
    monkeypatch.setattr(_call, "_plans", {})
    weight = zj.prepack(np.ones((64, 64), "bfloat16"))
    zj.linear(np.ones((500, 64), "bfloat16"), weight)
    loaded = len(code_cache._addresses)
    for m in range(1, 130):
        assert (zj.linear(np.ones((m, 64), "bfloat16"), weight) == 64).all()
    assert len(code_cache._addresses) == loaded and len(_call._plans) <= 40


COUNT_COMPILES = """
    from zenjit.dispatch.runtime import code_cache
    names = []
    code_cache.compile_listeners.append(names.append)
    assert zj.apply(np.float32([-1, 2]), "relu").tolist() == [0, 2]
    print(len(names))
"""


def compiles(folder):
    return int(run_python(COUNT_COMPILES, ZENJIT_CACHE_DIR=str(folder)).stdout)


def test_the_disk_cache_survives_races_and_damage(tmp_path):
    with ThreadPoolExecutor(2) as threads:
        assert max(threads.map(compiles, [tmp_path] * 2)) > 0
    files = sorted(tmp_path.iterdir())
    assert len(files) == 5 and compiles(tmp_path) == 0
    code = [path.read_bytes() for path in files]
    files[0].write_bytes(code[0][:-9])
    files[1].write_bytes(code[1][:200] + b"\xcc" + code[1][201:])
    files[2].write_bytes(code[3])
    files[3].write_bytes(b"")
    assert compiles(tmp_path) == 4
    assert [path.read_bytes()[:32] == code_cache._checksum(path.stem, path.read_bytes()[32:]) for path in files] == [
        True
    ] * 5


def test_a_folder_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    assert compiles(tmp_path / "file" / "kernels") == 5
