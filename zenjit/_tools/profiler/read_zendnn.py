"""ZenDNN 5.2 and 6: a marker, `key=value` pairs and a time."""

import re
from array import array
from collections.abc import Callable

from .model import Call, LineReader, milliseconds, size, solving
from .problems import Axis, Convolution, Experts, Product, Rows, attention_shape, bags_shape, join

Pairs = dict[str, str]

_TIME = re.compile(r"time[=:] ?([-+.\deE]+) ?(ms|us|s)")
_MS_PER = {"ms": 1.0, "us": 1e-3, "s": 1e3}
_ADDRESS = re.compile(r"weight_address[=:](?:0x)?([0-9a-fA-F]{0,15})")
_PAIR = re.compile(r"(?<!\w)(\w+)=(\[[^\[\]]*\]|[^,]*)")
_GROUP_PAIR = re.compile(r"(?<!\w)(\w+)(?:\[0\])?=([\w>+]*)")
_OPERATOR = re.compile(r"([A-Za-z ]{1,40}) (?:operator|context) (execute|create) - ")
_TENSOR = re.compile(r"\[([\d,]+)\]:(\w+)")
_OTHER_MODULE = re.compile(r"\[(?:API|COM|COMMON|TEST|DEBUG) *\]")
_GROUPED = re.compile(r"\[GRP|LOWOHA group_(?:gemm|matmul)_direct")
_NO_SIZE = re.compile(r"thread|_dt$|_dtype$|algo|kernel$")
_DATA_TYPES = ("f32", "f16", "bf16", "s32", "s64", "s16", "s8", "s4", "u32", "u16", "u8", "u4")
_TYPE_NAMES = {str(i): name for i, name in enumerate(_DATA_TYPES, 1)}  # some releases print the number in this enum
_QUANTIZING = ("quantize", "quant_params")
_QUANTIZED_INSIDE = {(x, weight) for x in ("f32", "bf16", "f16") for weight in ("s8", "s4")}
_MAX_BETWEEN = 64  # records of other threads, about one each
_NORMS = {
    "RMSNorm": "rms_norm",
    "LayerNorm": "layer_norm",
    "BatchNorm": "batch_norm",
    "FusedAddRMSNorm": "fused_add_rms_norm",
    "FusedLayerNormAdd": "fused_layer_norm_add",
}


def _types(pairs: Pairs, *keys: str) -> tuple[str, ...]:
    return tuple(_TYPE_NAMES.get(pairs[key], pairs[key]) for key in keys if pairs.get(key, "0") != "0")


def _fused(call: Call, pairs: Pairs) -> Call:
    steps = re.findall(r"[A-Za-z]\w*", pairs.get("post_op") or pairs.get("post_ops", ""))
    return call._replace(post_ops=tuple(step for step in steps if step != "none"), bias=pairs.get("bias") == "true")


def _matmul(name: str, pairs: Pairs) -> Call:
    m, k, n = size(pairs["M"]), size(pairs["K"]), size(pairs["N"])
    problem = Product.of((size(pairs.get("Batch_A", 1)), m, k), (size(pairs.get("Batch_B", 1)), k, n))
    return _fused(solving("matmul", problem, _types(pairs, "input_dtype", "weight_dtype", "output_dtype")), pairs)


def _conv(name: str, pairs: Pairs) -> Call:
    h, w = (
        Axis(
            *(size(pairs[f"{key}_{axis}"]) for key in ("in", "out", "filter")),
            *(size(pairs.get(f"{key}_{axis}", 1)) for key in ("stride", "dilation")),
        )
        for axis in "hw"
    )
    channels = size(pairs["in_c"])
    groups = size(pairs.get("groups", channels if "DEPTHWISE" in name else 1))
    problem = Convolution(size(pairs["batch"]), channels, size(pairs["out_c"]), groups, h, w)
    return _fused(solving("conv2d", problem, _types(pairs, "input_dtype", "weight_dtype", "output_dtype")), pairs)


def _norm(name: str, pairs: Pairs) -> Call:
    problem = Rows(size(pairs["batch"]), size(pairs["norm_size"]))
    if name == "BatchNorm" and (channels := size(pairs.get("num_channels", 0))):
        problem = Rows(problem.rows * problem.width, channels)
    return solving(_NORMS[name], problem, _types(pairs, "src_dt", "dst_dt"))


def _softmax(name: str, pairs: Pairs) -> Call:
    rows = size(pairs["batch"]) * size(pairs.get("inner_size", 1))
    return solving("softmax", Rows(rows, size(pairs["axis_dim"])), _types(pairs, "src_dt", "dst_dt"))


def _sdpa(name: str, pairs: Pairs) -> Call:
    query = [size(pairs[key]) for key in ("batch", "num_heads", "seq_len", "head_dim") if key in pairs]
    keys = size(pairs.get("kv_seq_len", 0)) or size(pairs.get("seq_len", 0))
    return Call("attention", attention_shape(query, keys), _types(pairs, "qkv_dt"))


def _sizes(pairs: Pairs) -> str:
    """For a record of no known form: every number that may be a size, so that unlike calls stay apart."""
    return " ".join(f"{key}={value}" for key, value in pairs.items() if value.isdigit() and not _NO_SIZE.search(key))


def _bags(name: str, pairs: Pairs) -> Call:
    types = _types(pairs, "table_dtype", "output_dtype")
    if not pairs.keys() >= {"num_embeddings", "embedding_dim", "num_indices", "num_bags"}:
        return Call("embedding_bag", _sizes(pairs), types)
    table, ids = [size(pairs["num_embeddings"]), size(pairs["embedding_dim"])], size(pairs["num_indices"])
    if pairs.get("algo") == "none":  # no reduction
        return Call("embedding", join([ids, table[1]]), types)
    return Call("embedding_bag", bags_shape(table, ids, size(pairs["num_bags"])), types)


def _pool(op: str, pairs: Pairs) -> Call:
    """With oneDNN's descriptor for a shape."""
    try:
        shape = "mb{batch}ic{channels}_ih{in_h}oh{out_h}kh{kernel_h}sh{stride_h}dh0ph{pad_t}".format_map(pairs)
        shape += "_iw{in_w}ow{out_w}kw{kernel_w}sw{stride_w}dw0pw{pad_l}".format_map(pairs)
    except KeyError:
        shape = _sizes(pairs)
    return Call(op, shape, _types(pairs, "src_dt", "dst_dt"))


def _prepack(name: str, pairs: Pairs) -> Call:
    shape = join([size(pairs[key]) for key in "KN" if key in pairs])
    return Call(name.removesuffix("_into"), shape, _types(pairs, "wei_dtype"), phase="create")


def _other(name: str, pairs: Pairs) -> Call:
    op = "quantize" if "_Quantize" in name else name.split()[0].removesuffix("_direct")
    dims = [size(pairs[key]) for key in ("batch", "M", "K", "N") if key in pairs]
    shape = join(dims) if "M" in pairs and len(dims) > 1 else _sizes(pairs)
    types = _types(pairs, "src_dtype", "dst_dtype", "src_dt", "dst_dt", "table_dtype")
    return Call("quant_params" if "Dynamic_Compute" in name else op, shape, types)


_PARSERS: dict[str, Callable[[str, Pairs], Call]] = {
    "matmul_direct": _matmul,
    "conv_direct": _conv,
    "softmax_direct": _softmax,
    "sdpa_direct": _sdpa,
    "embedding_bag_direct": _bags,
    "weight_prepack_into": _prepack,
    "weight_unreorder_into": _prepack,
    **dict.fromkeys(_NORMS, _norm),
}


def _direct(text: str) -> Call:
    name, colon, rest = text.removeprefix("LOWOHA ").partition(":")
    if not colon or "=" in name:
        name, _, rest = text.removeprefix("LOWOHA ").partition(" ")
    pairs = dict(_PAIR.findall(rest))
    if name == "pooling_direct":
        call = _pool("max_pool2d" if "max_pooling" in rest else "avg_pool2d", pairs)
    else:
        call = _PARSERS.get(name.split()[0], _other)(name, pairs)
    return call._replace(kernel=pairs.get("kernel") or pairs.get("algo", ""))


def _group(text: str) -> Call:
    pairs = dict(_GROUP_PAIR.findall(text.replace("down_proj=", " ")))
    if text.startswith("LOWOHA") and not pairs.keys() >= {"num_ops", "sum", "K", "N"}:  # early releases give no sizes
        return Call("group_matmul", _sizes(pairs), kernel=pairs.get("mode", ""))
    experts, rows, k, n = (size(pairs[key]) for key in ("num_ops", "sum", "K", "N"))
    problem = Experts(
        experts,
        rows,
        k,
        n,
        n_down=size(pairs.get("N_down", 0)),
        gated=pairs.get("act", "none") != "none",
        top_k=size(pairs.get("topk", 1)),
    )
    op = "group_matmul"
    if problem.n_down:
        op = "gated_mlp" if problem.experts == 1 and "topk" not in pairs else "fused_moe"
    call = solving(op, problem, tuple(pairs["dtype"].split(">")) if "dtype" in pairs else (), pairs.get("mode", ""))
    return call._replace(post_ops=(pairs["act"],) if problem.gated else ())


def _operator(text: str) -> Call:
    """A record of the object interface: `Embedding operator execute - NAME,kernel:native,indices[1,12]:s64:a:,...`."""
    head = _OPERATOR.match(text)
    if head is None:
        raise ValueError("no operator name")
    op = head[1].strip().lower().replace(" ", "_")
    tensors = [([size(n) for n in dims.split(",")], dtype) for dims, dtype in _TENSOR.findall(text)]
    kernel = found[1] if (found := re.search(r"kernel:(\w+)", text)) else ""
    shape, types = (join(tensors[-1][0]), (tensors[-1][1],)) if tensors else ("", ())
    if head[2] == "create":
        return Call(op, shape, types, kernel, phase="create")
    if op in ("embag", "embedding_bag"):  # the result alone does not say how many rows were read
        return Call("embedding_bag", ":".join(join(dims) for dims, _ in tensors), types, kernel)
    if op != "matmul":
        return Call(op, shape, types, kernel)
    (a, a_type), (b, b_type), *bias, (_, out_type) = tensors
    steps = re.findall(r"[A-Za-z]\w*", text.partition("post-op")[2].partition(",")[0])
    call = solving(op, Product.of(a, b), (a_type, b_type, out_type), kernel)
    return call._replace(post_ops=tuple(steps), bias=bool(bias))


def _without_group_sizes(text: str) -> str:
    """Leaves only the sum of `M=[1,2](sum=3)`. The sizes change with every routing, so no line would repeat."""
    before, _, rest = text.partition(" M=[")
    listed, _, after = rest.partition("]")
    total = "" if after.startswith("(sum=") else f"sum={sum(map(size, listed.split(',')))}"
    return f"{before} {total}{after}"


def _width(quantizing: Call) -> int | None:
    last = quantizing.shape.rpartition("x")[2]
    return int(last) if last.isdecimal() else None


def _stamp(line: str, at: int) -> float:
    """When the call ended, in seconds; NaN if the prefix is gone."""
    try:
        return float(line[line.rfind("[", 0, at) + 1 : at].rstrip("]: "))
    except ValueError:
        return float("nan")


class ZendnnReader(LineReader):
    def __init__(self) -> None:
        super().__init__("zendnn", "ZenDNN 5.2/6")
        # For each record: when it ended, and whether its weight is constant.
        self._ends = array("d")
        self._constant = bytearray()

    def feed(self, line: str, at: int, number: int) -> None:
        if line[at] == " ":  # the operator's name stands before the marker
            at = max(line.rfind(":", 0, at), line.rfind("]", 0, at)) + 1
        end = line.rfind("time", at)
        time = _TIME.match(line, max(end, at)) or _TIME.search(line, at)
        if time is None:
            if _OTHER_MODULE.search(line, 0, at):  # the API log repeats each record without a time
                return
            raise ValueError("no time")
        ms = milliseconds(float(time[1]) * _MS_PER[time[2]])
        text, weight = line[at : time.start()], 0
        constant = "is_weights_const=true" in text
        if address := _ADDRESS.match(text, text.rfind("weight_address")):
            text = text[: address.start()] + text[address.end() :]
            weight = int(address[1] or "0", 16) if constant else 0
        elif " M=[" in text:
            text = _without_group_sizes(text)
        index, ended = self.index_of(text), _stamp(line, at)
        call, start = self.log.calls[index], ended - ms / 1e3
        if call.op == "attention":
            self._drop_products(dict(_PAIR.findall(text)), start, number)
        elif isinstance(call.problem, Product) and "dynamic_quant=true" in text:
            self._drop_quantizing(call.problem, ms, start, number)
        elif isinstance(call.problem, Experts) and call.types[:2] in _QUANTIZED_INSIDE:
            self._drop_experts_quantizing(call.problem, start, number)
        self.log.add(index, ms, number)
        self.log.weights.append(weight)
        self._ends.append(ended)
        self._constant.append(constant)

    def parse(self, text: str) -> Call:
        if _GROUPED.match(text):
            return _group(text)
        return _direct(text) if text.startswith("LOWOHA") else _operator(text)

    def _call(self, record: int) -> Call:
        return self.log.calls[self.log.ids[record]]

    def _drop(self, record: int, outer: int) -> None:
        """Removes a record whose time is part of that on line `outer`."""
        log = self.log
        log.enclosed.extend((log.lines.pop(record), outer))
        del log.ids[record], log.ms[record], log.weights[record], self._ends[record], self._constant[record]

    def _drop_quantizing(self, product: Product, ms: float, start: float, number: int) -> None:
        """Removes the quantizing of a product's input, in one step or two. Other threads' records may lie between."""
        last = len(self._ends) - 1
        for record in range(last, max(last - _MAX_BETWEEN, -1), -1):
            inner = self._call(record)
            fits = inner.op in _QUANTIZING and _width(inner) in (None, product.k) and self.log.ms[record] <= ms
            if fits and (record == last or self._ends[record] > start):
                self._drop(record, number)
                if inner.op == "quantize" and record and self._call(record - 1)[:2] == ("quant_params", inner.shape):
                    self._drop(record - 1, number)
                return

    def _drop_experts_quantizing(self, experts: Experts, start: float, number: int) -> None:
        """Removes the quantizing of each expert's rows."""
        while self._ends and self._ends[-1] > start:
            inner = self._call(-1)
            if inner.op not in _QUANTIZING or _width(inner) not in (experts.k, experts.k_down):
                break
            self._drop(-1, number)

    def _drop_products(self, attention: Pairs, start: float, number: int) -> None:
        """Removes the products that an attention call logged from inside, just before its own record.

        No one sign is safe: the clock is read some time after a call ends, and a model's own product can have a
        tile's shape or a changing weight. So it takes two out of three.
        """
        dim, queries = size(attention.get("head_dim", 0)), size(attention.get("seq_len", 0))
        keys = size(attention.get("kv_seq_len", 0)) or queries
        while self._ends and isinstance(tile := self._call(-1).problem, Product):
            fits = tile.m <= queries and ((tile.k == dim and tile.n <= keys) or (tile.n == dim and tile.k <= keys))
            if fits + (self._ends[-1] > start) + (not self._constant[-1]) < 2:
                break
            self._drop(-1, number)
