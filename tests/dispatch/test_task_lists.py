"""How the work of experts is cut into tasks."""

import heapq
from collections import deque

import numpy as np
import pytest

import zenjit as zj
from tests.support.expert_reference import SCHEDULES, skewed
from tests.support.internals import tier
from zenjit._call import Operator, call
from zenjit.dispatch.planners import elementwise
from zenjit.dispatch.planners.experts import groups
from zenjit.dispatch.planners.gemm import packs
from zenjit.dispatch.planners.gemm.products import Input, Product
from zenjit.dispatch.program.operands import Operand
from zenjit.kernels.experts.groups import Destination, Piece
from zenjit.kernels.lang import width_of

# experts, top-k, H, I
MODELS = {"granite": (32, 8, 1024, 512), "qwen3": (128, 8, 2048, 768), "mixtral": (8, 2, 4096, 14336)}
made = {}  # the products that were planned


def plan_tasks(plan, shape, tokens, top_k, schedule, sizes):
    """Only the task list of a bfloat16 product, whose weight need not exist."""
    nowhere = Operand(0, "uint8", (), ())
    geometry = packs.geometry(plan.target, packs.format_for(plan.target, "bfloat16")[0], (shape[0], 1, shape[1]))
    product = Product(plan, Input("bfloat16"), packs.Weight(nowhere, geometry), "float32")
    matrix = groups.Work(product, None, Destination(None, None)).matrix
    load = groups.Load(tokens * top_k, min(sizes.size, tokens * top_k), tokens)
    tasks = groups.task_list(plan, [matrix], groups.runs_of_sizes(plan, sizes, load), load, schedule)
    for words in tasks.pieces, tasks.length:
        elementwise.apply(plan, words, plan.result(words.shape, "int64"), "int64")
    made[shape] = product


TASKS = Operator("tasks", "sizes", plan_tasks)


def task_list(ids, experts, shape, threads, schedule):
    """(expert, row, rows, column, columns) of each task, checked to cover each output once, and the product."""
    sizes = np.bincount(ids.ravel(), minlength=experts)
    with zj.options(threads=threads):
        words, (count,) = call(TASKS, (shape, *ids.shape, schedule), None, sizes)
    room, product = words.reshape(-1, width_of(Piece)), made[shape]
    assert count <= len(room)
    tasks, unit = room[:count, :5], product.main.b.columns
    covered, owners = np.zeros((ids.size, -(-shape[0] // unit)), int), np.repeat(range(experts), sizes)
    for expert, row, rows, column, columns in tasks[tasks[:, 2] > 0].tolist():
        assert owners[row] == owners[row + rows - 1] == expert and column % unit == 0 and column + columns <= shape[0]
        covered[row : row + rows, column // unit : -(-(column + columns) // unit)] += 1
    assert (covered == 1).all() and set(tasks[:, 0]) == set(ids.ravel())
    return tasks, product


def finish_time(costs, threads):
    """As the pool runs a list: each thread takes its own stretch, then helps with the next ones."""
    stretches = [deque(costs[len(costs) * t // threads : len(costs) * (t + 1) // threads]) for t in range(threads)]
    free = [(0.0, t) for t in range(threads)]
    for _ in costs:
        now, t = heapq.heappop(free)
        stretch = next(s for s in stretches[t:] + stretches[:t] if s)
        heapq.heappush(free, (now + stretch.popleft(), t))
    return max(free)[0]


def timing(ids, experts, shape, threads, schedule):
    """The modelled time, and that of an even share of the uncut work."""
    tasks, product = task_list(ids, experts, shape, threads, schedule)
    whole = sum(product.nanoseconds(rows, shape[0]) for rows in np.bincount(ids.ravel()).tolist())
    costs = [product.nanoseconds(*task) for task in tasks[:, [2, 4]].tolist()]
    return finish_time(costs, threads), whole / threads


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_schedule_cuts_as_its_name_says(rng, schedule):
    ids = skewed(rng, 600, 40, 1, 2.0)
    sizes, threads, n = np.bincount(ids.ravel(), minlength=40), 16, 2056
    tasks, _ = task_list(ids, 40, (n, 512), threads, schedule)
    expert, _, rows, _, columns = tasks.T
    pieces, active = np.bincount(expert, minlength=40), np.flatnonzero(sizes)
    assert len(active) < 40
    if schedule == "sequential":
        assert (expert.reshape(threads, -1) == active).all()
    elif schedule == "per_expert":
        assert expert.tolist() == active.tolist()
    else:
        assert pieces.argmax() == sizes.argmax() and pieces.max() > threads > pieces[active].min()
        cut = {"m_tile": (True, False), "n_tile": (False, True), "multilevel": (True, True)}[schedule]
        assert ((rows < sizes[expert]).any(), (columns < n).any()) == cut


@pytest.mark.parametrize(
    ("threads", "rows", "n", "why"),
    [
        (1, 64, 512, "schedule per_expert on 1 thread, since one thread"),
        (4, 2, 512, "schedule n_tile on 4 threads, since no expert has more than 2 rows"),
        (4, 2000, 4, "schedule m_tile on 4 threads, since the columns fill only one panel"),
        (4, 2000, 128, "schedule multilevel on 4 threads, since the heaviest expert may need"),
    ],
)
def test_dispatcher_explains_its_choice(threads, rows, n, why):
    arrays = np.zeros((rows, 512), np.float32), np.zeros((2, 512, n), np.float32), [rows, 0]
    with zj.options(threads=threads):
        assert why in zj.explain(zj.group_matmul, *arrays).why
        assert "schedule sequential" in zj.explain(zj.group_matmul, *arrays, schedule="sequential").why


@pytest.mark.parametrize("threads", [2, 8, 32, 128])
@pytest.mark.parametrize("model", MODELS)
def test_dispatcher_balances_skewed_routing(rng, model, threads):
    experts, top_k, hidden, inner = MODELS[model]
    for tokens in 1, 16, 256, 1024:
        ids = skewed(rng, tokens, experts, top_k)
        for shape in (2 * inner, hidden), (hidden, inner):
            auto, even = timing(ids, experts, shape, threads, "auto")
            best = min(timing(ids, experts, shape, threads, schedule)[0] for schedule in SCHEDULES)
            assert auto <= 1.1 * best + 4000 and auto <= 1.15 * even + 4000, (tokens, shape, auto / best, auto / even)


def test_dispatcher_balances_wide_tiles_over_many_threads(rng):
    with zj.options(isa=tier("avx512_bf16")):
        test_dispatcher_balances_skewed_routing(rng, "mixtral", 128)
