"""`zj.tune`. Where speed matters, candidates differ by a sleep that no noise can hide."""

import functools
import itertools
import time

import numpy as np
import pytest

import zenjit as zj
from tests.support import normal, run_python


def problems(result):
    return {next(iter(row["candidate"].values())): row["problem"] for row in result.table}


def test_the_fastest_is_best_and_the_table_is_in_order():
    result = zj.tune(lambda seconds: (seconds and time.sleep(seconds)) or None, space={"seconds": [0.01, 0]})
    assert result.best == {"seconds": 0} and type(result.best) is dict
    assert [row["candidate"] for row in result.table] == [{"seconds": 0}, {"seconds": 0.01}]
    assert result.table[1]["seconds"] >= 0.01 and result.table[1]["problem"] is None


def test_options_are_set_and_keywords_passed_in_turns():
    seen, before = [], zj.get_options()

    def function(a, *, b, precision, function):
        now = zj.get_options()
        seen.append((a, b, function, precision, now["precision"], now["threads"]))

    zj.tune(function, 1, b=2, function=3, space={"threads": [1, 3], "precision": iter(["own"])})
    assert set(seen) == {(1, 2, 3, "own", "f32", 1), (1, 2, 3, "own", "f32", 3)} and zj.get_options() == before
    assert len(list(itertools.groupby(seen))) >= 6


def test_a_wrong_or_failing_candidate_is_reported_and_never_best(rng):
    x = normal(rng, 1000)
    x[0] = -1e30  # must not widen the bound for the others

    def function(x, how):
        if how in ("right", "rounded"):
            time.sleep(0.001)
        ways = {"right": x, "rounded": x * np.float32(1 + 1e-6), "off": x + 0.01, "nan": x * np.nan, "short": x[1:]}
        return (ways | {"two": (x, x), "none": None})[how]

    hows = ["raises", "right", "rounded", "off", "nan", "short", "two", "none"]
    result = zj.tune(function, x, space={"how": hows})
    found = problems(result)
    assert result.best["how"] in ("right", "rounded") and found["right"] is found["rounded"] is None
    assert found["raises"] == "KeyError: 'raises'"
    assert all(found[how].startswith("differs from the first") for how in hows[3:])


def test_integers_must_be_equal_and_a_precision_may_round(rng):
    assert problems(zj.tune(lambda n: np.array([10**9 + n]), space={"n": [0, 1]}))[1]
    x = normal(rng, (16, 64))
    assert not any(problems(zj.tune(zj.linear, x, x, space={"precision": ["f32", "bf16"]})).values())


@pytest.mark.parametrize("start", [0, 1], ids=["empty", "holding the result"])
def test_a_candidate_that_skips_part_of_its_output_is_caught(start):
    def double(x, outs, count):
        outs["y"][:count] = 2 * x[:count]

    x = np.arange(1.0, 9)
    out = 2 * x * start
    assert [*map(bool, problems(zj.tune(double, x, {"y": out}, space={"count": [8, 7, 0]})).values())] == [0, 1, 1]
    assert (out == 2 * x * start).all() and (x == np.arange(1, 9)).all()


def test_every_call_of_an_update_starts_from_the_given_contents():
    x, seen = np.zeros(6)[::2], set()

    def update(x, n):
        seen.add(x[0])
        x += 1

    assert not any(problems(zj.tune(functools.partial(update, x), space={"n": [1, 2]})).values())
    assert seen <= {0, 1} and not x.any()  # 1 in the one call that finds it to be an update


def test_an_interrupt_restores_the_arrays():
    x, calls = np.zeros(3), itertools.count()

    def update(x, n):
        x += 1
        if next(calls) == 9:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        zj.tune(update, x, space={"n": [1, 2]})
    assert not x.any()


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"space": [1]}, TypeError, "space must be a dict"),
        ({"space": {"isa": "generic"}}, TypeError, "must be a list"),
        ({"space": {"n": []}}, ValueError, "is empty"),
        ({"space": {"n": itertools.count()}}, ValueError, "more than 10,000"),
        ({"space": {"n": [1]}, "n": 2}, TypeError, "both in space"),
        ({"space": {"m": [1, 2]}}, TypeError, "unexpected keyword argument 'm'"),
    ],
)
def test_refusals(keywords, error, message):
    with pytest.raises(error, match=message):
        zj.tune(lambda n=0: n, **keywords)


def test_users_text_stays_text():
    nasty = "<b>[red]$\\bad{$\x1b[2J"

    def function(text):
        if text:
            raise ValueError(text)

    result = zj.tune(function, space={"text": ["", nasty]})
    assert str(result.table).count("<b>[red]$\\bad{$\\x1b[2J") == 2 and "\x1b" not in repr(result)
    assert "<b>" not in result._repr_html_() and result.table._repr_html_().count("&lt;b&gt;") == 2
    figure = pytest.importorskip("matplotlib.figure").Figure()
    assert result.plot(ax=figure.subplots()) is figure
    figure.draw_without_rendering()  # as a formula, the text would not parse
    assert [bar.get_width() > 0 for bar in figure.axes[0].patches] == [True, False]


def test_only_a_terminal_gets_a_bar():
    script = """
        import os, sys
        del os.environ["FORCE_COLOR"]  # to an old rich, even an empty one means a terminal
        zj.tune(lambda n: 0, space={"n": [1]})
        print("terminal", file=sys.stderr)
        os.environ.update(FORCE_COLOR="1", TERM="xterm")
        zj.tune(lambda n: 0, space={"n": [1]})
    """
    done = run_python(script, FORCE_COLOR="")
    assert done.stderr.startswith("terminal") and "zenjit tune: checking 1 of 1" in done.stderr and not done.stdout
