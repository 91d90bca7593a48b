import random
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from profiler_samples import event, onednn, read, report, zendnn

from zenjit._tools.profiler.iterations import find_iterations
from zenjit._tools.profiler.model import ProfileError
from zenjit._tools.profiler.repeats import SMALLEST_SHARE, longest_runs

PASS = "e" + "qqqoud" * 4 + "h"


def log_of(calls):
    """One product for each letter; other characters are reorders."""
    return "".join(onednn(f"8x{ord(c)}:{ord(c)}x8") if c.isalpha() else onednn("8x8", op="reorder") for c in calls)


def iterations(calls, given=None):
    bounds = find_iterations(read(log_of(calls)), given).bounds
    return [calls[a:b] for a, b in pairwise(bounds)]


@pytest.mark.parametrize("passes", [2, 3, 10])
@pytest.mark.parametrize("warm_up", ["", "xyz", "....", PASS.upper(), PASS.replace("u", ".u")])
@pytest.mark.parametrize("end", ["", PASS[:1], PASS[:15], "xy"])
def test_passes_are_found_between_a_warm_up_and_a_cut_off_end(passes, warm_up, end):
    assert iterations(warm_up + PASS * passes + end) == [PASS] * passes


@pytest.mark.parametrize("one", ["ab" * 40 + "h", "h" + "ab" * 40, ("ab" * 5 + "c") * 7 + "h", "a"])
@pytest.mark.parametrize("passes", [2, 5])
def test_layers_are_not_taken_for_iterations(one, passes):
    assert iterations(one * passes) == [one] * passes


def test_a_warm_up_longer_than_the_loop():
    assert iterations("".join(map(chr, range(0x4E00, 0x4F00))) + PASS * 3) == [PASS] * 3


@pytest.mark.parametrize("odd", [PASS.replace("u", "", 1), PASS.replace("u", "ux", 1), PASS + "x"])
@pytest.mark.parametrize("position", [1, 2, 3])
def test_one_odd_iteration_does_not_split_the_loop(odd, position):
    passes = [odd if i == position else PASS for i in range(6)]
    assert iterations("".join(passes)) == passes


def test_weights_tell_equal_layers_from_iterations():
    text = "".join(zendnn(n=n, address=4096 * layer + n) for layer in range(6) for n in (8, 16))
    assert report(text * 5).iterations == 5


def test_decoding_with_a_growing_context():
    def step(keys):
        return (log_of("q") + onednn(f"4x1x64:4x64x{keys}") + log_of("o")) * 3 + log_of("h")

    assert report("".join(step(keys) for keys in range(10, 30))).iterations == 20


@pytest.mark.parametrize(("first", "last"), [("e", "h"), ("", "h"), ("e", "")])
def test_a_varying_number_of_experts(first, last):
    rng = random.Random(0)
    passes = [first + "".join("qor" + "ud" * rng.randint(2, 5) for _ in range(6)) + last for _ in range(12)]
    assert iterations("".join(passes)) == passes


def test_no_pattern_reports_the_whole_log():
    rng = random.Random(0)
    for text in (
        log_of("abcdefg"),
        log_of("a" * 10 + "b" * 10 + "c" * 10),
        "".join(zendnn(m) for m in range(1, 50)),
        *(log_of(rng.choices("abcdefghijklmnopqrstuvwxyz"[:kinds], k=300)) for kinds in (2, 5, 26)),
        log_of("a" * 50 + "b") + "0:PASSED __REPRO: --matmul 8x97:97x8\n",
    ):
        result = report(text)
        assert (result.iterations, result.total_ms) == (None, 0.5 * len(result.log.ids))
        assert "whole log" in result.notes[0]


def test_profiler_steps_are_iterations():
    steps = [event(f"ProfilerStep#{i}", 100 * i, 90, cat="user_annotation") for i in range(3)]
    assert report([*steps, *(event(f"op{i}", 100 * i + 1, 5) for i in range(3))]).iterations == 3


def test_a_given_count_overrides_the_pattern():
    assert iterations("x" + "ab" * 6, 2) == ["ababab"] * 2
    assert iterations("xy" + PASS * 2, 3) == ["xy", PASS, PASS]
    assert iterations("abcdef", 3) == ["ab", "cd", "ef"]
    assert iterations("x" + PASS * 2, 1) == ["x" + PASS * 2]
    with pytest.raises(ProfileError, match="only 3 call"):
        iterations("abc", 4)


def test_choosing_an_iteration():
    text = "".join(onednn(ms=100, step="create") * (i == 2) + onednn(ms=i) for i in range(1, 6))
    totals = [report(text, iteration=i).total_ms for i in (None, 1, 5, -1, "all")]
    assert totals == [4, 1, 5, 5, 15]
    assert [report(text, iteration=i).creation_ms for i in (1, 2, 3)] == [0, 100, 0]
    with pytest.raises(ProfileError, match="iterations 1 to 5"):
        report(text, iteration=6)


def longest_by_brute_force(tokens):
    best = 0
    for period in range(1, len(tokens) // 2 + 1):
        streak = 0
        for a, b in zip(tokens, tokens[period:], strict=False):
            streak = streak + 1 if a == b else 0
            best = max(best, streak + period) if streak >= period else best
    return best


WORDS = st.lists(st.integers(0, 2), max_size=5)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.tuples(*[WORDS] * 5), st.integers(1, 9), st.integers(1, 5))
def test_the_longest_run_is_the_one_brute_force_finds(words, layers, passes):
    warm_up, head, layer, tail, end = words
    tokens = warm_up + (head + layer * layers + tail) * passes + end
    run, expected = next(iter(longest_runs(np.array(tokens, int))), None), longest_by_brute_force(tokens)
    if expected and expected * SMALLEST_SHARE >= len(tokens):
        assert run.stop - run.start == expected
        assert tokens[run.start : run.stop - run.period] == tokens[run.start + run.period : run.stop]
    else:
        assert run is None or run.stop - run.start <= expected
