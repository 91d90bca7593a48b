"""Rewrite the generated parts of the manual: the entries of `api.md` and the table in `support.md`.

A part stands between `<!-- name arguments -->` and `<!-- end -->`.
"""

import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial, reduce
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import zenjit as zj
import zenjit.distributed
import zenjit.hls4ml
import zenjit.onnx
import zenjit.torch
from zenjit.dispatch.machine import isa
from zenjit.dispatch.program.plans import Plan
from zenjit.dispatch.program.programs import Program, Step
from zenjit.dispatch.runtime import tracing
from zenjit.kernels import lang
from zenjit.kernels.simd import TIERS, Target

# It ends a docstring. The reference has those keywords at its top instead.
SHARED_KEYWORDS = "For the shared keywords, see `help(zenjit)`."
ONLY_RETURNED = ("PackedWeight", "genomics.Genotypes", "distributed.ShardedWeight")  # their constructors are internal
FLOATS = ("float32", "bfloat16", "float16", "float64")
# The first of these that a kernel's assembly has, by its name in the table.
STEPS = {
    "BF16": "vdpbf16ps",
    "FP16": r"vfn?m(add|sub)\d+ph",
    "VNNI": "vpdp(busd|wssd)",
    "madd": "pmadd(ubsw|wd)",
    "MMLA": "[su]mmla",
    "dot": r"\bu?[su]dot",
    "mull": "smull",
    "FMA": r"vfn?m(add|sub)\d+p|fml[as]",
}


def public(path: str) -> Any:
    """`path` is relative to the package, which is itself "zenjit"."""
    return reduce(getattr, path.split("."), zj) if path != "zenjit" else zj


def parameters(item: Any) -> list[inspect.Parameter]:
    """Those that a user passes, without annotations."""
    given = inspect.signature(item).parameters.values()
    return [p.replace(annotation=p.empty) for p in given if p.name != "self"]


def methods(item: Any) -> dict[str, Any]:
    """The public ones that a class defines itself."""
    own = {name: getattr(item, name) for name in vars(item) if name[0] != "_"} if inspect.isclass(item) else {}
    return {name: member for name, member in own.items() if inspect.isroutine(member)}


def _entry(path: str) -> Iterator[str]:
    item = public(path)
    if not inspect.ismodule(item):
        yield f"### {path}"
        if path not in ONLY_RETURNED:
            yield f"`{path}{inspect.Signature(parameters(item))}`"
    yield inspect.cleandoc(item.__doc__).removesuffix(SHARED_KEYWORDS).strip()
    rows = [
        f"| `{name}{inspect.Signature(parameters(method))}` | {' '.join(method.__doc__.split())} |"
        for name, method in methods(item).items()
    ]
    if rows:
        yield "\n".join(["| Method | Gives |", "|---|---|", *rows])


def names(*paths: str) -> str:
    """Each name's heading, signature, docstring and methods. A module gives only its docstring."""
    return "\n" + "\n\n".join(part for path in paths for part in _entry(path)) + "\n"


def _float_calls(dtype: str) -> dict[str, Callable[[], Any]]:
    x = np.ones((128, 256), dtype)
    square, image, ids = np.ones((256, 256), dtype), x.reshape(16, 16, 128), np.zeros((128, 1), int)
    experts = square[None], square[None, :, :128]
    return {
        "`linear`, `matmul`, `matmul_chain`, `dot`, `inner`, `tensordot`, `einsum`": partial(zj.linear, x, square),
        "`group_matmul`, `fused_moe`, `gated_mlp`": partial(zj.fused_moe, x, *experts, ids),
        "`conv2d`, `conv1d`, `conv_transpose2d`": partial(
            zj.conv2d, image, np.ones((3, 3, 128, 64), dtype), algorithm="direct"
        ),
        "`conv2d`, depthwise": partial(zj.conv2d, image, np.ones((3, 3, 1, 128), dtype), groups=128),
        "`attention`": partial(zj.attention, *[x[None]] * 3),
        "`layer_norm`, `fused_layer_norm_add`": partial(zj.layer_norm, x, x[0], x[0]),
        "`rms_norm`, `fused_add_rms_norm`": partial(zj.rms_norm, x, x[0]),
        "`group_norm`": partial(zj.group_norm, image[None], 4),
        "`resize`": partial(zj.resize, image[None], (32, 32), mode="linear"),
        "`batch_norm`": partial(zj.batch_norm, x, x[0], x[0]),
        "`quantize`, `quant_params`": partial(zj.quantize, x, scale=0.1),
        "`dequantize`": partial(zj.dequantize, zj.QuantizedArray(x.astype("int8"), 0.1), dtype),
        "`cast`, `apply`": partial(zj.cast, x, "bfloat16"),
        "`softmax`": partial(zj.softmax, x),
        "`topk`": partial(zj.topk, x, 2),
        "`vecdot`": partial(zj.vecdot, x, x),
        "`rope`": partial(zj.rope, x, x[:, :128], x[:, :128]),
        "`route`": partial(zj.route, x, 2),
        "`max_pool2d`, `avg_pool2d`": partial(zj.max_pool2d, image, 2),
        "`embedding`, `embedding_bag`": partial(zj.embedding_bag, x, [0, 1], [0]),
    }


def _calls() -> Iterator[tuple[str, str, Callable[[], Any]]]:
    """The operators, the type and a call that stands for them."""
    by_type = {dtype: _float_calls(dtype) for dtype in FLOATS}
    yield from ((name, dtype, by_type[dtype][name]) for name in by_type["float32"] for dtype in FLOATS)
    x, products = np.ones((128, 256), np.float32), "Products and experts"
    weights = {code: zj.quantize(x, code, block_size=32) for code in ("int8", "int4", "float4_e2m1fn", "float8_e4m3fn")}
    for dtype in FLOATS[:2]:
        for code, weight in weights.items():
            yield f"{products}, quantized weight, {dtype} input", code, partial(zj.linear, x.astype(dtype), weight)
    for code, weight in weights.items():
        yield f"{products}, `quantize_input`", code, partial(zj.linear, x, weight, quantize_input=True)
    for name, weight in ("float32", x), ("int8", weights["int8"]), ("int4", weights["int4"]):
        yield f'{products}, `precision="int16"`', name, partial(zj.linear, x, weight, precision="int16")
    filters = zj.quantize(np.ones((3, 3, 128, 64), np.float32), axis=-1)
    yield "`conv2d`, `quantize_input`", "int8", partial(zj.conv2d, x.reshape(16, 16, 128), filters, quantize_input=True)
    for code in ("int4", "int8", "int16"):
        yield "`matmul`, exact", code, partial(zj.matmul, x.astype(code), x.T.astype(code))
    yield (
        "`genomics.ccc_tally`, `genomics.ccc`, `genomics.ccc_pairs`",
        "2-bit",
        partial(zj.genomics.ccc_tally, x.astype("uint8")),
    )
    codes = zj.QuantizedArray(x.astype("int8"), 0.1)
    yield "`integer.add`", "int8", partial(zj.integer.add, codes, codes, scale=0.1)
    yield "`integer.layer_norm`", "int8", partial(zj.integer.layer_norm, codes, scale=0.1)
    yield "`integer.softmax`", "int8", partial(zj.integer.softmax, codes)


class _Planned(BaseException):
    pass


def _main_kernel(call: Callable[[], Any]) -> lang.Variant:
    """Of the call's plan, which is not compiled. Only the packing of its weights runs."""
    of_one, plans = Program.of_one, []

    def stop(plan: Plan) -> Program:
        if tracing.pending.packing:
            return of_one(plan)
        plans.append(plan)
        raise _Planned

    def stop_traced(steps: Sequence[Step]) -> None:
        plans.extend(step.plan for step in steps)
        raise _Planned

    traced = mock.patch("zenjit._graph.compiled.Program", stop_traced)
    with mock.patch.object(Program, "of_one", stop), traced, suppress(_Planned):
        call()
    return plans[0].kernels()[0]


@cache
def _cell(variant: lang.Variant, tier: Target) -> str:
    assembly = lang.assembly(variant, tier)
    width = next(
        bits
        for bits, register in ((512, "%zmm"), (256, "%ymm"), (128, r"%xmm|\bv\d+\."), (64, ""))
        if re.search(register, assembly)
    )
    return " ".join([str(width), *[name for name, pattern in STEPS.items() if re.search(pattern, assembly)][:1]])


def _column(tier: Target, calls: list[Callable[[], Any]]) -> list[str]:
    with zj.options(isa=isa.available().get(tier.name) or tier.emulated_on(isa.best())):
        return [_cell(_main_kernel(call), tier) for call in calls]


def support(*run_on_hardware: str) -> str:
    """Operator by type by tier. Types that give the same cells share a row."""
    operators, types, calls = zip(*_calls(), strict=True)
    columns = [
        [cell if name in run_on_hardware else f"*{cell}*" for cell in _column(tier, list(calls))]
        for name, tier in TIERS.items()
    ]
    rows: dict[tuple[str, ...], list[str]] = {}
    for operator, dtype, *cells in zip(operators, types, *columns, strict=True):
        rows.setdefault((operator, *cells), []).append(dtype)
    table = [
        ["Operator", "Types", *(f"`{name}`" for name in TIERS)],
        ["---"] * (2 + len(TIERS)),
        ["Has run", "", *("on hardware" if name in run_on_hardware else "*emulated*" for name in TIERS)],
        *([operator, ", ".join(dtypes), *cells] for (operator, *cells), dtypes in rows.items()),
    ]
    return "\n".join(f"| {' | '.join(row)} |" for row in table)


def rewritten(page: Path) -> str:
    def part(found: re.Match[str]) -> str:
        make = {"names": names, "support": support}[found[2]]
        return f"{found[1]}\n{make(*found[3].split())}\n<!-- end -->"

    return re.sub(r"(<!-- (names|support) (.*?) -->).*?<!-- end -->", part, page.read_text(), flags=re.DOTALL)


if __name__ == "__main__":
    for page in (Path(__file__).with_name(name) for name in ("api.md", "support.md")):
        page.write_text(rewritten(page))
