"""ZenDNN 5.2 and 6: a marker, `key=value` pairs and a time."""

import re
from array import array
from collections.abc import Callable

from .model import Call, LineReader, milliseconds, size, solving
from .problems import Axis, Convolution, Experts, Product, Rows, attention_shape, join

Pairs = dict[str, str]

_TIME = re.compile(r"time[=:] ?([-+.\deE]+) ?(ms|us|s)")
_MS_PER = {"ms": 1.0, "us": 1e-3, "s": 1e3}
_ADDRESS = re.compile(r"weight_address[=:](?:0x)?([0-9a-fA-F]{0,15})")
_PAIR = re.compile(r"(?<!\w)(\w+)=(\[[^\[\]]*\]|[^,]*)")
_GROUP_PAIR = re.compile(r"(?<!\w)(\w+)(?:\[0\])?=([\w>+]*)")
_OPERATOR = re.compile(r"([A-Za-z ]{1,40}) (?:operator|context) (execute|create) - ")
_TENSOR = re.compile(r"\[([\d,]+)\]:(\w+)")
_OTHER_MODULE = re.compile(r"\[(?:API|COM|COMMON|TEST|DEBUG) *\]")
_NORMS = {
    "RMSNorm": "rms_norm",
    "LayerNorm": "layer_norm",
    "BatchNorm": "batch_norm",
    "FusedAddRMSNorm": "fused_add_rms_norm",
    "FusedLayerNormAdd": "fused_layer_norm_add",
}


def _types(pairs: Pairs, *keys: str) -> tuple[str, ...]:
    return tuple(pairs[key] for key in keys if key in pairs)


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
    return solving("softmax", Rows(size(pairs["batch"]), size(pairs["axis_dim"])), _types(pairs, "src_dt", "dst_dt"))


def _sdpa(name: str, pairs: Pairs) -> Call:
    query = [size(pairs[key]) for key in ("batch", "num_heads", "seq_len", "head_dim") if key in pairs]
    keys = size(pairs.get("kv_seq_len", 0)) or size(pairs.get("seq_len", 0))
    return Call("attention", attention_shape(query, keys), _types(pairs, "qkv_dt"))


def _other(name: str, pairs: Pairs) -> Call:
    op = "quantize" if "_Quantize" in name else name.split()[0].removesuffix("_direct")
    for keys in (("M", "K"), ("M", "N"), ("num_embeddings", "embedding_dim")):
        if all(key in pairs for key in keys):
            shape = join([size(pairs[key]) for key in keys])
            break
    else:
        shape = " ".join([f"{key}={value}" for key, value in pairs.items() if value.isdigit()][:4])
    return Call(op, shape, _types(pairs, "src_dtype", "dst_dtype", "table_dtype"))


_PARSERS: dict[str, Callable[[str, Pairs], Call]] = {
    "matmul_direct": _matmul,
    "conv_direct": _conv,
    "softmax_direct": _softmax,
    "sdpa_direct": _sdpa,
    **dict.fromkeys(_NORMS, _norm),
}


def _direct(text: str) -> Call:
    name, colon, rest = text.removeprefix("LOWOHA ").partition(":")
    if not colon or "=" in name:
        name, _, rest = text.removeprefix("LOWOHA ").partition(" ")
    pairs = dict(_PAIR.findall(rest))
    call = _PARSERS.get(name.split()[0], _other)(name, pairs)
    return call._replace(kernel=pairs.get("kernel") or pairs.get("algo", ""))


def _group(text: str) -> Call:
    pairs = dict(_GROUP_PAIR.findall(text.replace("down_proj=", " ")))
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


def _stamp(line: str, at: int) -> float:
    """When the call ended, in seconds; NaN if the prefix is gone."""
    try:
        return float(line[line.rfind("[", 0, at) + 1 : at].rstrip("]: "))
    except ValueError:
        return float("nan")


class ZendnnReader(LineReader):
    def __init__(self) -> None:
        super().__init__("zendnn", "ZenDNN 5.2/6")
        # For each record of the latest unbroken run of products: when it ended, and whether its weight is constant.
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
        elif text.startswith("[GRP"):
            text = _without_group_sizes(text)
        index = self.index_of(text)
        op = self.log.calls[index].op
        if op == "matmul":
            self._ends.append(_stamp(line, at))
            self._constant.append(constant)
        else:
            if op == "attention":
                self._drop_enclosed(dict(_PAIR.findall(text)), _stamp(line, at) - ms / 1e3, number)
            del self._ends[:], self._constant[:]
        self.log.add(index, ms, number)
        self.log.weights.append(weight)

    def parse(self, text: str) -> Call:
        return _direct(text) if text.startswith("LOWOHA") else _group(text) if text[0] == "[" else _operator(text)

    def _drop_enclosed(self, attention: Pairs, start: float, number: int) -> None:
        """Removes the products that an attention call logged from inside, just before its own record.

        No one sign is safe: the clock is read some time after a call ends, and a model's own product can have a
        tile's shape or a changing weight. So it takes two out of three.
        """
        log = self.log
        dim, queries = size(attention.get("head_dim", 0)), size(attention.get("seq_len", 0))
        keys = size(attention.get("kv_seq_len", 0)) or queries
        while self._ends:
            tile = log.calls[log.ids[-1]].problem
            fits = (
                isinstance(tile, Product)
                and tile.m <= queries
                and ((tile.k == dim and tile.n <= keys) or (tile.n == dim and tile.k <= keys))
            )
            if fits + (self._ends.pop() > start) + (not self._constant.pop()) < 2:
                break
            log.enclosed.extend((log.lines.pop(), number))
            del log.ids[-1], log.ms[-1], log.weights[-1]
