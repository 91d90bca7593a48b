"""The jobs that the manual quotes, as a table and a chart. Each is whole classes, and names its peers."""

import statistics
from pathlib import Path
from typing import NamedTuple

from bench import tables
from bench.case import Case
from bench.results import Run, verdicts

# In users' words.
JOBS = {
    "NumPy programs under jit": ["jit-numpy-f32"],
    "NumPy programs, against other compilers": ["jit-peers-f32"],
    "PyTorch models": ["torch-models-f32"],
    "ONNX models": ["onnx-models-f32"],
    'Whole models with precision="fast"': ["fast-encoder-f32", "fast-cnn-f32"],
    "A GGUF language model, reading a prompt": ["gguf-prefill-Q4_K_M"],
    "A GGUF language model, writing": ["gguf-decode-Q4_K_M"],
    "ResNet-50 in int8, from ONNX": ["onnx-qdq-resnet50-int8"],
    "An ONNX language model, writing": ["onnx-decode-f32"],
    "4-bit weights by 8-bit inputs": ["w4a8-m1-f32", "w4a8-m16-f32", "w4a8-m512-f32"],
    "4-bit weights by many float32 rows": ["w4only-m512-f32"],
    "Large float32 products": ["linear-prefill-f32"],
    "float32 products of one row": ["linear-decode-f32"],
    "Mixtures of experts": ["moe-few-f32", "moe-many-f32"],
    "Attention": ["attention-decode-f32", "attention-prefill-f32"],
    "Norms": ["norm-row-f32", "norm-cache-f32", "norm-memory-f32"],
    "ResNet-50's convolutions": ["conv-resnet-f32"],
    "Group norm": ["group-norm-f32"],
    "Table lookups": ["lookup-f32"],
}


class Headline(NamedTuple):
    job: str
    ratios: list[float]
    peers: str

    @property
    def mean(self) -> float:
        return statistics.geometric_mean(self.ratios)


def among(table: list[Case]) -> list[Case]:
    """The cases of the quoted classes, job by job, so that a run that is stopped has whole rows."""
    names = [name for job in JOBS.values() for name in job]
    return [case for name in names for case in table if case.bars[0].of(case.dtype) == name]


def gathered(run: Run) -> tuple[list[Headline], list[str]]:
    """The jobs, fastest first; and why the others are left out, such as for a ratio to a slow path or a stand-in."""
    found, rows, left_out = {tables.class_name(verdict): verdict for verdict in verdicts(run.results)}, [], []
    for job, names in JOBS.items():
        if doubts := {why for name in names for why in (tables.caveats(found[name]) if name in found else ["not run"])}:
            left_out.append(f"Left out: {job} ({', '.join(sorted(doubts))})")
        else:
            classes = [found[name] for name in names]
            ratios = [ratio for verdict in classes for ratio in verdict.values.values()]
            rows.append(Headline(job, ratios, tables.rivals(classes)))
    return sorted(rows, key=lambda row: -row.mean), left_out


def render(run: Run) -> str:
    found, left_out = gathered(run)
    rows = [[row.job, *(tables.figure(x, "ratio") for x in (row.mean, min(row.ratios))), row.peers] for row in found]
    table = tables.markdown([["Job", "Ratio", "Worst case", "Fastest peers"], *rows])
    return "\n".join([tables.hardware(run), "", *table, "", *left_out]).rstrip()


def draw(run: Run, path: Path) -> None:
    """A bar from 1x for each job's mean, with a line over its cases."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    rows = gathered(run)[0]
    if not rows:
        raise ValueError("the run has no whole job to draw")
    figure = Figure(figsize=(9, 1.1 + 0.25 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for y, row in enumerate(rows):
        axes.barh(y, row.mean - 1, 0.7, 1, color="tab:blue" if row.mean >= 1 else "tab:orange")
        axes.plot([min(row.ratios), max(row.ratios)], [y, y], "|-", color="0.2", linewidth=0.8, markersize=5)
    libraries = (dict.fromkeys(peer.split()[0] for peer in row.peers.split(", ")) for row in rows)
    against = [f"{row.mean:.2f}x  {', '.join(names)}" for row, names in zip(rows, libraries, strict=True)]
    axes.secondary_yaxis("right").set_yticks(range(len(rows)), against)
    axes.axvline(1, color="0.2", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_yticks(range(len(rows)), [row.job for row in rows])
    axes.set(ylim=(len(rows) - 0.4, -0.6), title=tables.hardware(run))
    axes.set_xlabel("Speed over the fastest peer: mean, and range of cases")
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, dpi=120)
