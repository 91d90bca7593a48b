"""Steps that Python runs in the middle of a program."""

import numpy as np
import pytest

import zenjit as zj
from zenjit._graph.pauses import Pause, pause, stages, with_state

rng = np.random.default_rng(0)
wq, wk, wo = rng.standard_normal((3, 32, 32), np.float32) / 6


def attend(cache, q, k):
    cache["keys"] = np.concatenate([cache["keys"], k])
    return [zj.attention(q, cache["keys"], cache["keys"])]


def test_one_trace_serves_a_cache_that_grows():
    traces = []

    @zj.jit
    def step(x):
        traces.append(x.shape)
        (y,) = pause(x._graph, Pause(attend, "attend", "it grows"), [x @ wq, x @ wk], [(x.shape, x.dtype)])
        return x + y @ wo

    xs = rng.standard_normal((6, 1, 32), np.float32)
    cache = {"keys": np.zeros((0, 32), np.float32)}
    for n, x in enumerate(xs):
        keys = xs[: n + 1, 0].astype(np.float64) @ wk
        weights = np.exp(x @ wq @ keys.T / np.sqrt(32))
        with zj.profile() if n % 2 else zj.options():
            y = with_state(cache, step, x)
        np.testing.assert_allclose(y, x + weights / weights.sum() @ keys @ wo, atol=1e-5)
    assert len(traces) == 1
    assert [each.op for each in zj.explain(step, x).steps] == ["linear", "python", "matmul"]  # q and k are one product


def test_pauses_run_in_order_and_see_arguments_and_constants():
    def note(seen, *arrays):
        seen += [array.copy() for array in arrays]
        return []

    @zj.jit
    def function(x):
        pause(x._graph, Pause(note, "note", ""), [x[::-1, 1], wq.T], [])
        x[0] = x[1]
        pause(x._graph, Pause(note, "note", ""), [x, x[:0]], [])

    x, seen = np.arange(12, dtype=np.float32).reshape(3, 4)[:, ::2], []
    with_state(seen, function, x)
    assert [array.tolist() for array in seen] == [[10, 6, 2], wq.T.tolist(), [[4, 6], [4, 6], [8, 10]], []]


def test_an_error_after_a_pause_is_its_own_steps():
    @zj.jit
    def function(x, ids):
        (ids,) = pause(x._graph, Pause(lambda _, ids: [ids + 5], "shift", ""), [ids], [(ids.shape, ids.dtype)])
        return x[ids]

    x = np.arange(8, dtype=np.float32)
    assert function(x, np.array([1, 2])).tolist() == [6, 7]
    with pytest.raises(IndexError, match="9"):
        function(x, np.array([1, 4]))


def test_stages_are_as_few_as_can_be():
    needs = {"a": "", "B": "a", "c": "a", "D": "c", "e": "BD", "F": "", "G": "eF"}
    assert stages(needs, needs.get, str.isupper) == [["a", "c"], ["B", "D", "F"], ["e"], ["G"]]
