"""The README's table. It quotes whole classes, each with its peers, and no ratio to a slow path or a stand-in."""

from bench import tables
from bench.case import Case
from bench.results import Run, verdicts

JOBS = {
    "Plain NumPy programs under jit": ["jit-numpy-f32", "jit-peers-f32"],
    "int4 language models: prefill; decoding": ["model-prefill-int4", "model-decode-int4"],
    "int4 weights, int8 activations: 1; 16; 512 rows": ["w4a8-m1-f32", "w4a8-m16-f32", "w4a8-m512-f32"],
    "float32 products: 1 row; 128 and more": ["linear-decode-f32", "linear-prefill-f32"],
    "The same in int16, 128 rows and more": ["linear-int16-f32"],
    "Mixtures of experts: under 256 tokens; 256": ["moe-few-f32", "moe-many-f32"],
    "Attention: decoding; prefill": ["attention-decode-f32", "attention-prefill-f32"],
    "Norms: one row; in cache; from memory": ["norm-row-f32", "norm-cache-f32", "norm-memory-f32"],
    "Whole float32 models: ResNet-50; MiniLM": ["resnet50-f32", "model-minilm-f32"],
    "ResNet-50 in int8: on the operators; as a QDQ file": ["resnet50-narrow-int8", "onnx-qdq-resnet50-int8"],
    "ResNet-50's convolutions": ["conv-resnet-f32"],
    "Batches of small products": ["awkward-batched-f32"],
}


def among(table: list[Case]) -> list[Case]:
    """The cases of the quoted classes, job by job, so that a run that is stopped has whole rows."""
    names = [name for job in JOBS.values() for name in job]
    return [case for name in names for case in table if case.bars[0].of(case.dtype) == name]


def render(run: Run) -> str:
    found = {tables.class_name(verdict): verdict for verdict in verdicts(run.results)}
    rows, left_out = [["Job", "Ratio", "Worst case", "Fastest peers"]], []
    for job, names in JOBS.items():
        doubts = {why for name in names for why in (tables.caveats(found[name]) if name in found else ["not run"])}
        if doubts:
            left_out.append(f"Left out: {job} ({', '.join(sorted(doubts))})")
            continue
        classes = [found[name] for name in names]
        means = "; ".join(tables.figure(verdict.mean, "ratio") for verdict in classes)
        worst = min(verdict.values[verdict.worst] for verdict in classes)
        rows.append([job, means, tables.figure(worst, "ratio"), tables.rivals(classes)])
    return "\n".join([tables.hardware(run), "", *tables.markdown(rows), "", *left_out]).rstrip()
