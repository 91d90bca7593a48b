"""Settings of the process, the detection of tiers and cores, and the split of a product."""

from types import SimpleNamespace

import numpy as np
import pytest

import zenjit as zj
from zenjit.dispatch.machine import isa, settings, system
from zenjit.kernels.simd import arm


def test_set_options_reaches_into_open_blocks_and_round_trips(monkeypatch):
    monkeypatch.setattr(settings, "_process", settings.current())
    before = zj.get_options()
    with zj.options(threads=3):
        zj.set_options(threads=9, batch_invariant=True)
        assert zj.get_options() == before | {"threads": 3, "batch_invariant": True}
    with pytest.raises(ValueError, match="precision"):
        zj.set_options(threads=1, precision="f8")
    assert zj.get_options()["threads"] == 9
    zj.set_options(**before)
    assert zj.get_options() == before


@pytest.mark.parametrize(
    ("variable", "text", "name", "value"),
    [
        ("ZENJIT_ISA", "Generic", "isa", "generic"),
        ("ZENJIT_NUM_THREADS", " 7 ", "threads", 7),
        ("OMP_NUM_THREADS", "6,2", "threads", 6),
        ("ZENJIT_SPLIT_THRESHOLD", "100", "split_threshold", 100),
        ("ZENJIT_PRECISION", "bf16", "precision", "bf16"),
        ("ZENJIT_BATCH_INVARIANT", "1", "batch_invariant", True),
        ("ZENJIT_NATIVE_F16", "off", "native_f16", False),
        ("ZENJIT_WEIGHT_CACHE_BYTES", "4096", "weight_cache_bytes", 4096),
        ("ZENJIT_VERBOSE", "true", "verbose", True),
    ],
)
def test_environment(monkeypatch, variable, text, name, value):
    monkeypatch.setattr(settings, "_process", None)
    monkeypatch.delenv("ZENJIT_NUM_THREADS", raising=False)
    monkeypatch.setenv(variable, text)
    assert zj.get_options()[name] == value


def test_a_bad_variable_is_named(monkeypatch):
    monkeypatch.setattr(settings, "_process", None)
    monkeypatch.setenv("ZENJIT_NUM_THREADS", "many")
    with pytest.raises(ValueError, match="ZENJIT_NUM_THREADS must be an integer, got 'many'"):
        zj.rms_norm(np.ones(3))


@pytest.mark.parametrize(
    ("flags", "tiers"),
    [
        ("sse4.2 avx", "generic"),
        ("neon dotprod", "generic neon neon_dot"),
        ("avx avx2 fma f16c avxvnni", "generic avx2 avx2_vnni"),
        (
            "avx avx2 fma f16c avx512f avx512bw avx512dq avx512vl avx512vnni avx512bf16",  # Zen 4
            "generic avx2 avx512 avx512_vnni avx512_bf16",
        ),
    ],
)
def test_tiers_are_sets_of_features(monkeypatch, flags, tiers):
    monkeypatch.setattr(isa, "cpu_features", lambda: frozenset(flags.split()))
    assert list(isa.available.__wrapped__()) == tiers.split()


def test_macos_is_asked_for_arms_features(monkeypatch):
    known = {b"hw.optional.neon": 1, b"hw.optional.arm.FEAT_DotProd": 1, b"hw.optional.arm.FEAT_I8MM": 0}

    def sysctlbyname(name, value, *rest):
        value._obj.value = known[name]

    monkeypatch.setattr(system, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(system, "_library", SimpleNamespace(sysctlbyname=sysctlbyname))
    monkeypatch.setattr(isa, "PROBES", arm.PROBES)
    assert isa.cpu_features.__wrapped__() == {"neon", "dotprod"}


@pytest.mark.parametrize(
    ("membership", "files", "threads"),
    [
        ("0::/", {"cpu.max": "400000 100000"}, 4),
        ("0::/pod/app", {"pod/app/cpu.max": "max 100000", "pod/cpu.max": "250000 100000"}, 3),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_a_cgroup_quota_limits_the_threads_of_a_large_host(tmp_path, monkeypatch, membership, files, threads):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(64), raising=False)
    for name, text in {"proc/self/cgroup": membership, **{f"sys/fs/cgroup/{n}": t for n, t in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert system.usable_cores(tmp_path) == threads


def test_explain_shows_the_split_and_writes_nothing():
    x, weight, out = np.ones((256, 256), "f4"), zj.prepack(np.ones((512, 256), "f4")), np.zeros((256, 512), "f4")
    for threshold, words in [(512, "split by columns among 4"), (513, "split by rows among 4")]:
        with zj.options(threads=4, split_threshold=threshold):
            plan = zj.explain(zj.linear, x, weight, out=out)
        assert words in plan.why and plan.tasks >= 4 and plan.isa == zj.get_options()["isa"] and plan.tile[0] == 6
    assert not out.any() and plan.inner_loop and plan.inner_loop in plan.asm and "llvm.fmuladd" in plan.llvm_ir
    with pytest.raises(ValueError, match="runs no zenjit kernel"):
        zj.explain(np.sum, x)
