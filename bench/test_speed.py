"""Every case of the table. A wrong result fails; a missed bar is reported."""

from functools import cache

from bench import peers, timing
from bench.case import SHORT_NAMES
from bench.results import Result


@cache
def limit(name):
    """GOPS of a dtype, or GB/s of "memory"."""
    from zenjit.dispatch.planners import limits

    timing.pause()
    return limits.read_bandwidth() if name == "memory" else limits.peak_gflops(name)


def roofline(contest, seconds):
    """Our rate and its share of the limit that binds: the one under which the work would take longest."""
    work = {name: amount for name, amount in [(contest.peak, contest.flops), ("memory", contest.nbytes)] if amount}
    if not work:
        return {}
    name = max(work, key=lambda name: work[name] / limit(name))
    rate = work[name] / seconds / 1e9
    return {"rate": rate, "limit": name, "share": rate / limit(name)}


def test(case_id, benchmark, request, table, class_sizes, effort, libraries, results):
    case = table[case_id]
    contest = case.build(case)
    request.addfinalizer(peers.forget_weights)
    if contest.close:
        request.addfinalizer(contest.close)
    call = timing.checked_call(contest)
    if benchmark.disabled:
        benchmark(lambda: None)  # or it warns that it was not used
        return
    rivals, absent = timing.enlist(contest, effort, libraries)
    times = timing.take_turns(benchmark.pedantic, contest, call, rivals, effort)
    seconds = benchmark.stats["median"]
    if any(bar.metric == "share" for bar in case.bars):
        limit.cache_clear()  # the machine drifts, so a limit that a bar rests on is measured beside its case
    bars = [(bar, class_sizes[bar, case.dtype]) for bar in case.bars]
    ran = [peer for peer in contest.peers if peer.name in times]
    types = {peer.name: peer.dtype or SHORT_NAMES.get(case.dtype, case.dtype) for peer in ran}
    facts = {"peer_types": types, "handicap": peers.handicap(case.dtype, ran), **roofline(contest, seconds)}
    results.append(Result(case.id, case.dtype, bars, seconds, times, absent, **facts))
    benchmark.extra_info.update(results[-1].to_json())
