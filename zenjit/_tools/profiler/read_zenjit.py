"""zenjit's own log, as `log_lines.log_line` writes it."""

import re
from contextlib import suppress
from math import prod

from .log_lines import MARKER
from .model import DAMAGE, Call, LineReader, milliseconds, short_type, size, sizes
from .problems import Axis, Convolution, Experts, Problem, Product, Rows, attention_shape, bags_shape, join

Shapes = list[list[int]]  # of the operands, then the result

_TIMES = re.compile(r",compile=([^,]*)ms,pack=([^,]*)ms,(?:[^,]*,)*?time=([^,m]*)ms")
_MULTIPLIED = re.compile(r"[( ](\w+)[\w+]* x \(?(\w+)")  # as in "strip(WordDot int16+scale x (int8 2x16, ..."
_ROW_OPERATORS = {"softmax", "batch_norm", "layer_norm", "rms_norm", "fused_add_rms_norm", "fused_layer_norm_add"}


def _convolution(shapes: Shapes, dims: dict[str, int]) -> Convolution:
    (*batch, height, width, channels), weight, (*_, out_h, out_w, out_channels) = shapes[0], shapes[1], shapes[-1]

    def axis(name: str, length: int, out: int, kernel: int) -> Axis:
        dilation = dims.get(f"dilation_{name}", 1)
        implied = max(1, round((length - dilation * (kernel - 1) - 1) / (out - 1))) if out > 1 else 1
        return Axis(length, out, kernel, dims.get(f"stride_{name}", implied), dilation)

    groups = channels // weight[2] if weight[3] == out_channels else channels  # else it is [KH, KW, C, multiplier]
    h, w = axis("h", height, out_h, weight[0]), axis("w", width, out_w, weight[1])
    return Convolution(prod(batch), channels, out_channels, groups, h, w)


def _problem(op: str, shapes: Shapes, dims: dict[str, int], flops: int) -> Problem | None:
    if "tasks" in dims:  # a user's kernel, whatever its name
        return None
    x = shapes[0]
    if op in ("linear", "matmul"):
        batch, m, k, n = dims.get("batch", 1), dims["m"], dims["k"], dims["n"]
        return Product.of((batch, m, k), (prod(shapes[1][:-2]), k, n))
    if op == "conv2d":
        return _convolution(shapes, dims)
    if op == "group_matmul":
        experts, k, n = shapes[1]
        return Experts(experts, x[0], k, n)
    if op in ("fused_moe", "gated_mlp"):
        one_row = Experts(prod(shapes[1][:-2]), 1, x[-1], shapes[1][-2], shapes[-1][-1])
        return one_row._replace(rows=flops // one_row.flops)
    if op in _ROW_OPERATORS:
        # The second shape is a weight's, if there is one; a residual or the result has the rank of x.
        width = dims.get("width", prod(shapes[1]) if len(shapes[1]) < len(x) else x[-1])
        return Rows(prod(x) // width, width)
    return None


def arithmetic(kernel: str, dtypes: list[str]) -> str:
    """The type that a product multiplies in. `precision` and `quantize_input` show only in the kernel's name."""
    left, right = found.groups() if (found := _MULTIPLIED.search(kernel)) else (dtypes[0], "")
    if "int" in left:
        return "int4" if "int4" in right else "int8"
    return left if left in ("bfloat16", "float64") else "float32"


class ZenjitReader(LineReader):
    def __init__(self, *, own_names: bool = False) -> None:
        """With `own_names`, `linear` is not renamed to `matmul`."""
        super().__init__("zenjit", "zenjit")
        self._own_names = own_names

    def feed(self, line: str, at: int, number: int) -> None:
        times = _TIMES.search(line, at)
        if times is None:
            raise ValueError("no times")
        self.add(line[at + len(MARKER) : times.start()], *map(milliseconds, times.groups()), number=number)

    def add(self, text: str, *times: float, number: int) -> None:
        """Adds a call, given its milliseconds of compiling, packing and running."""
        log, index = self.log, self.index_of(text)
        if times[0] or times[1]:
            for phase, ms in zip(("compile", "pack"), times, strict=False):
                if ms:
                    log.add(log.intern(log.calls[index]._replace(phase=phase, cache_hit=None)), ms, number)
        log.add(index, times[2], number)

    def parse(self, text: str) -> Call:
        pairs = dict(pair.split("=", 1) for pair in text.split(","))
        op, flops = pairs["op"], int(pairs["flops"])
        shapes = [sizes(shape) if shape else [] for shape in pairs["shapes"].split(":")]
        types = [short_type(name) for name in pairs["dtypes"].split(":")]
        problem, shape = None, ":".join(join(shape) for shape in shapes[:-1] or shapes if shape)
        with suppress(*DAMAGE):  # operands in another form, such as lists of matrices, are shown as they are
            dims = {name: size(value) for name, value in (dim.split(":") for dim in pairs["dims"].split())}
            if problem := _problem(op, shapes, dims, flops):
                shape = problem.shape
            elif op == "attention":
                shape = attention_shape(shapes[0], shapes[1][-2])
            elif op == "embedding":
                shape = Rows.of(shapes[-1]).shape
            elif op == "embedding_bag" and "float" in pairs["dtypes"].split(":")[-2] and shapes[-2][1] == shapes[-1][1]:
                shape = bags_shape(shapes[-2], prod(shapes[0]), shapes[-1][0])
        has_weight = isinstance(problem, Product | Convolution | Experts)
        return Call(
            "matmul" if op == "linear" and not self._own_names else op,
            shape,
            (*types[: 2 if has_weight else 1], types[-1]),
            pairs["kernel"].partition("(")[0],  # the parameters would fill the table
            flops,
            problem,
            isa=pairs["isa"],
            cache_hit=pairs["cache"] == "hit",
            threads=size(pairs["threads"]),
            arithmetic=arithmetic(pairs["kernel"], pairs["dtypes"].split(":")),
        )
