"""oneDNN's verbose log, and ZenDNN 4.2 and 5.1, which took their columns from it."""

import re
from math import prod

from .model import Call, LineReader, milliseconds, size, sizes, solving
from .problems import Axis, Convolution, Product, Rows

# In the order of every release so far.
_COLUMNS = [
    "operation", "engine", "primitive", "implementation", "prop_kind", "memory_descriptors", "attributes", "auxiliary",
    "problem_desc", "exec_time",
]  # fmt: skip
_PREFIX = re.compile(r"\w+,(?:v\d+,)?(?:\d[\d.]*,)?(?:(primitive|graph|ukernel|common),)?")
_REMARK = re.compile(r"(?:info|error|warn\w*|debuginfo|create_nested[\w:]*|\w+:(?:check|dispatch|debuginfo|external)),")
_NUMBER = re.compile(r"\d+(?:\.\d*)?(?:[eE][-+]?\d+)?(?=\s|\"|\\n|$)")
_OPERAND = re.compile(r"\b(src|data|wei|bia|dst)(?:_\d)?[_:](f[48]_e\dm\d|[a-z]+\d+)")
_POST_OPS = re.compile(r"post[-_]ops:'?([^ ']*)")
_KEYED = re.compile(r"(?:[a-z]{1,2}\d+_?)+")
_LOOKUP_DIMS = re.compile(r",(\d[\dx:]*);?(?:alg:[^,]*)?(?:,|$)")
_PRODUCTS = ("matmul", "inner_product", "gemm_api")


def _keyed(dims: str) -> dict[str, int]:
    """`mb1_ic64oc64` as a dictionary."""
    if not _KEYED.fullmatch(dims):
        raise ValueError(f"{dims} is not a problem descriptor")
    return {key: size(value) for key, value in re.findall(r"([a-z]+)(\d+)", dims)}


def _product(dims: str) -> Product:
    if ":" in dims:
        a, b, *_ = dims.split(":")
        return Product.of(sizes(a), sizes(b))
    keyed = _keyed(dims)
    if "ic" in keyed:  # an inner product, perhaps over an image
        return Product(1, keyed["mb"], keyed["ic"] * prod(keyed.get(key, 1) for key in ("id", "ih", "iw")), keyed["oc"])
    return Product(keyed.get("b", keyed.get("mb", 1)), keyed["m"], keyed["k"], keyed["n"])


def _convolution(primitive: str, dims: str) -> Call:
    keyed = _keyed(dims)
    axes = {
        x: Axis(keyed["i" + x], keyed["o" + x], keyed["k" + x], keyed.get("s" + x, 1), keyed.get("d" + x, 0) + 1)
        for x in "dhw"
        if "i" + x in keyed
    }
    # Axes that equal the one before may be left out; a one-dimensional problem has only a width.
    h = axes.get("h") or axes.get("d") or Axis(1, 1, 1)
    w = axes.get("w") or axes.get("h") or axes["d"]
    problem = Convolution(keyed["mb"], keyed["ic"], keyed["oc"], keyed.get("g", 1), h, w)
    if primitive == "convolution" and "d" not in axes:
        return solving("conv2d", problem)
    spatial = [h, w, axes.get("d", Axis(1, 1, 1))]
    # A deconvolution applies its filter once for each input position.
    taps = prod((axis.out if primitive == "convolution" else axis.size) * axis.kernel for axis in spatial)
    flops = 2 * problem.batch * problem.channels // problem.groups * problem.out_channels * taps
    return Call("conv3d" if primitive == "convolution" else primitive, dims, flops=flops)


def _operator(primitive: str, auxiliary: str, dims: str) -> Call:
    if "*" in dims:  # a size that is given only when the primitive runs
        return Call("matmul" if primitive in _PRODUCTS else primitive, ":".join(dims.split(":")[:2]))
    if primitive in _PRODUCTS:
        return solving("matmul", _product(dims))
    if primitive in ("convolution", "deconvolution"):
        return _convolution(primitive, dims)
    if primitive == "layer_normalization":
        return solving("rms_norm" if re.search(r"flags:[A-Z]*M", auxiliary) else "layer_norm", Rows.of(sizes(dims)))
    if primitive == "batch_normalization":
        keyed = _keyed(dims)
        return solving("batch_norm", Rows(prod(keyed.get(key, 1) for key in ("mb", "id", "ih", "iw")), keyed["ic"]))
    if primitive in ("softmax", "softmax_v2", "logsoftmax"):
        axis = re.search(r"axis:(\d+)", auxiliary)
        return solving("softmax", Rows.along(sizes(dims), int(axis[1]) if axis else -1))
    if primitive in ("pooling", "pooling_v2") and "id" not in dims:
        return Call("max_pool2d" if "pooling_max" in auxiliary else "avg_pool2d", dims)
    if not primitive or not re.search(r"\d", dims):
        raise ValueError("no operator or no sizes")
    return Call(primitive, dims)


def _lookup_dims(columns: list[str]) -> str:
    """ZenDNN's embeddings run their sizes and algorithm together, or name them: `BS:32,ED:64,alg:sum`."""
    text = ",".join(["", *columns])
    if found := _LOOKUP_DIMS.search(text):
        return found[1]
    named = dict(re.findall(r"\b(BS|ED):(\d+)", text))
    return f"{named['BS']}x{named['ED']}"


def _record(operation: str, columns: list[str]) -> Call:
    """`columns` run from the primitive to the problem. Releases differ in the middle, so count from the ends."""
    primitive, kernel, propagation, memory, *middle, dims = columns
    if primitive.startswith("embedding"):
        dims = _lookup_dims(columns[2:])
    elif not middle:
        raise ValueError("too few columns")
    details = " ".join(middle)
    call = _operator(primitive, details, dims.strip())
    if propagation.startswith("backward"):
        call = call._replace(op=f"{call.op}_backward", problem=None)
    operands = dict(_OPERAND.findall(memory))
    steps = re.split(r"[+;]", found[1]) if (found := _POST_OPS.search(details)) else []
    if primitive == "eltwise":
        steps = re.findall(r"alg:(\w+)", details) + steps
    created = operation.startswith("create")
    return call._replace(
        types=tuple(operands[name] for name in ("src", "data", "wei", "dst") if name in operands),
        kernel=kernel,
        post_ops=tuple(step.partition(":")[0].removeprefix("eltwise_") for step in steps if step),
        bias="bia" in operands,
        phase="create" if created else "execute",
        cache_hit=operation.endswith("hit") if created and "cache_" in operation else None,
    )


def _time(column: str) -> float:
    """The number that starts a column; a program's own output may follow it."""
    try:
        return milliseconds(column)
    except ValueError:
        if found := _NUMBER.match(column):
            return milliseconds(found[0])
        raise


class OnednnReader(LineReader):
    def __init__(self) -> None:
        super().__init__("onednn", "oneDNN")
        self._template: list[str] = []  # set only where it differs from _COLUMNS

    def feed(self, line: str, at: int, number: int) -> None:
        prefix = _PREFIX.match(line, at)
        if prefix is None:
            raise ValueError("no columns")
        body, component = line[prefix.end() :], prefix[1] or "primitive"
        if component != "primitive":
            note = f"Lines of oneDNN's {component} component are left out: only primitives are counted."
            if body.startswith("exec,") and note not in self.log.notes:
                self.log.notes.append(note)
        elif not body.startswith("exec,") and _REMARK.match(body):
            self._remark(body, number)
        else:
            if self._template:
                named = dict(zip(self._template, body.split(","), strict=True))
                body = ",".join(named.get(column, "") for column in _COLUMNS)
            text, _, time = body.rpartition(",")
            ms = _time(time)
            self.log.add(self.index_of(text), ms, number)

    def parse(self, text: str) -> Call:
        operation, _engine, *columns = text.split(",")
        if operation.partition(":")[0] not in ("exec", "create"):
            raise ValueError(f"unknown operation {operation}")
        return _record(operation, columns)

    def _remark(self, body: str, number: int) -> None:
        if found := re.match(r"info,(?:prim_)?template:(?:timestamp,)?(.*)", body):
            columns = found[1].strip().split(",")
            if "problem_desc" in columns and "exec_time" in columns:
                self._template = columns if columns != _COLUMNS else []
                self.log.header += [number] if self._template else []
        elif found := re.match(r"info,cpu,.*nthr:(\d{1,6})", body):
            self.log.threads = int(found[1])
        elif found := re.match(r"info,\D{0,30} v(\d{1,4}\.\d{1,4})", body):
            self.log.form = f"oneDNN {found[1]}"


class OldZendnnReader(LineReader):
    def __init__(self) -> None:
        super().__init__("zendnn", "ZenDNN 4.2")

    def feed(self, line: str, at: int, number: int) -> None:
        end = line.rfind(",ms", at)
        text, _, time = line[at : end if end > 0 else None].rpartition(",")
        ms = _time(time)
        self.log.add(self.index_of(text), ms, number)

    def parse(self, text: str) -> Call:
        operation, *columns = text.removeprefix("zendnn_primitive_").split(",")
        if columns[0].startswith("cache_"):
            operation += ":" + columns.pop(0)
        del columns[0]  # the engine
        if columns[0].startswith("plugin_op:"):
            self.log.form = "ZenDNN 5.1"
            del columns[0]
        return _record(operation, columns)
