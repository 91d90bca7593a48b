"""Seeded random NumPy programs, as source text.

Floats are kept small multiples of 1/8, so every sum and product is exact in any order, and results must be equal.
Inexact steps come last, and are held against float64.
"""

import random
import warnings
from dataclasses import dataclass, field

import numpy as np

import zenjit as zj

TYPES = ["float32"] * 6 + ["float64", "int32", "int64"] * 2
TYPES += ["bool", "int8", "uint8", "int16", "uint16", "uint32", "uint64", "float16", "bfloat16"]
ERRORS = (OverflowError, IndexError, TypeError, ValueError)

# {a} is an array, and {b} and {c} mostly broadcast with it. See `_Blanks` for the rest.
ELEMENTWISE = """
{a} {op} {b}; {a} {op} {b}; {a} {op} {b}; {a} {op} {n}; {n} {op} {a}; {a} * {b} + {c}; -{a}; abs({a}); ~{a}
{a} ** {power}; np.{unary}({a}); np.{binary}({a}, {b}); np.{binary}({a}, {n}); np.add({a}, {b}, dtype={t})
np.multiply({a}, {b}, dtype={t}, casting='unsafe'); np.subtract({a}, {b}, order={order}); divmod({a}, {b})[{bit}]
np.modf({a})[{bit}]; np.where({a} > {n}, {b}, {c}); np.where({a}, {b}, {n}); np.where({a}, {n}, {n}); {a}.astype({t})
{a}.astype({t}, {order}, copy=False); {a}.astype({t}, casting='same_kind'); np.clip({a}, {n}, {n}); {a}.clip({b}, {c})
{a}.clip(max={n}); {a}.round({k}); np.isclose({a}, {b}); np.nan_to_num({a}); np.triu({a}, {k}); np.tril({a}, {k})
np.diff({a}, {count}, {axis}); np.diff({a}, axis={axis}, prepend={n}); np.outer({a}, {b}); np.subtract.outer({a}, {b})
{a} + np.arange({a}.shape[-1], dtype={t}); {a} * np.float32(2); {a}.real; {a}.imag
"""
REDUCTIONS = """
{a}.{fold}({axes}); {a}.{fold}({axes}, keepdims=True); np.{fold}({a}, axis={axes}, keepdims={flag})
{a} - {a}.{fold}({axis}, keepdims=True); ({a} * {b}).sum({axes}); {a}.sum({axes}, {t})
{a}.{fold}({axes}, where={b} > 0); {a}.max({axes}, initial={n}); {a}.min({axes}, initial={k}, where={b} > 0)
{a}.sum({axes}, initial={k}); {a}.argmax({one}); np.argmin({a}, {one}, keepdims={flag}); np.ptp({a}, {axes})
np.count_nonzero({a}, {axes}); np.{foldable}.reduce({a}, {axes}); np.trace({a}, {k}); {a}.mean({axes})
np.cumsum({a}, {one}); np.linalg.norm({a}, {norm}, {axes}, {flag})
"""
VIEWS = """
{a}[{index}]; {a}[{index}]; {a}[{index}]; {a}.T; {a}.mT; {a}.transpose({permutation}); {a}.swapaxes({axis}, {axis})
np.moveaxis({a}, {axis}, {axis}); {a}.reshape({shape}); np.reshape({a}, {shape}, order={order}); {a}.ravel({order})
{a}.flatten({order}); {a}.squeeze(); np.expand_dims({a}, {axis}); np.atleast_2d({a}); np.atleast_3d({a})
np.flip({a}, {axes}); np.rot90({a}, {k}); {a}.diagonal({k}); np.broadcast_to({a}, (2, *{a}.shape))
np.array_split({a}, 2, {axis})[{bit}]; np.split({a}, [1], {axis})[{bit}]
np.lib.stride_tricks.sliding_window_view({a}, 2, {axis}); {a}.view({integer}); np.ascontiguousarray({a}, like={a}[...])
np.asarray({a}, {t}, like={a}[...]); {a}.copy({order}); np.copy({a})
"""
MOVES = """
np.concatenate([{a}, {b}], {one}); np.concatenate([{a}, {a} + 1, {b}], {axis}); np.stack([{a}, {b}], {axis})
np.hstack([{a}, {b}]); np.vstack([{a}, {b}]); np.column_stack([{a}, {b}]); np.tile({a}, {count}); np.tile({a}, (2, 1))
{a}.repeat({count}, {one}); np.roll({a}, {k}, {one}); np.roll({a}, (1, {k}), ({axis}, {axis}))
np.pad({a}, ({count}, {count}), {mode}); np.diag({a}, {k}); np.pad({a}, 1, constant_values=(1, 2)); np.zeros_like({a})
np.ones_like({a}, {t}, {order}); np.full_like({a}, {n}); np.full_like({a}, {b})
np.zeros({a}.shape, {t}, like={a}[...]); np.array([{a}, {b}], like={a}[...])
"""
# NumPy promises no memory order for these two kinds, so their results are copied.
INDEXING = """
{a}[{ids}]; {a}[..., {ids}]; {a}[{b}.argmax(-1) % len({a})]; np.take({a}, {ids}, {one}); {a}[{ids}, ..., {ids}]
{a}.repeat(np.arange(len({a})) % 3, 0); np.take_along_axis({a}, {a}.argmin(-1, keepdims=True), -1)
"""
PRODUCTS = """
{a} @ {b}.mT; {a}.mT @ {b}; {a} @ {weight}; np.maximum({a} @ {weight} + 1, 0); np.dot({a}, {b}.T)
np.einsum('...i,...i->...', {a}, {b}); np.tensordot({a}, {b}, ({axis}, {axis})); np.vecdot({a}, {b})
"""
# These keep the shape, so that what follows becomes their epilogue, and writes get in its way.
LAYERS = """
{rows} @ {square}; {rows} @ {square} + {b}; np.maximum({rows} @ {square} - 1, 0) * {b}; {b} - ({rows} @ {square}) / 2
({rows} @ {square}) * ({rows} @ -{square}); {rows} @ {square} + np.arange({a}.shape[-1], dtype={a}.dtype)
zj.matmul({rows}, {square}, post_ops='relu'); zj.matmul({rows}, {square}, out={rows})
np.matmul({rows}, {square}, out={rows})
"""
WRITES = """
{a}[{index}] = {n}; {a}[...] = {b}; {a}[...] = {b} * 2; {a}[{index}] += 1; {a} {update}= {b}; {a} {update}= {n}
{a}[1:] = {a}[:-1]; {a}[..., :-1] += {a}[..., 1:]; {a}[...] = np.flip({a}, {axes}) + {b}; {a}[{index}] = {b}[{index}]
np.{binary}({b}, {c}, out={a}); np.add({b}, {n}, out={a}, where={c} > 0); np.absolute({b}, {a}, casting='unsafe')
{a}.fill({n}); np.copyto({a}, {b}.copy(), where={c} > 0); {a}[...] = {a}.max({axes}, keepdims=True); {a} -= {a}.T
np.sum(np.stack([{b}, {c}]), 0, out={a}); np.clip({b}, 0, 2, out={a}); {a}[{ids}] = {n}
{a}[[0, 0]] = {a}[[-1, 0]] + True
"""
ROUNDED_ONCE = "{a} / {b}; {a} / 3; 7 / {a}; np.sqrt(abs({a})); np.floor({a} / 3); {a} ** -1.0; {a} % 0.3; {a} // 0.3"
INEXACT = """
np.exp({a} / 64); np.tanh({a}) * {b}; {a}.mean({axes}); {a}.var({axes}); {a}.std({axes}, ddof=1, keepdims={flag})
np.log1p(abs({a})) + np.sin({b}); np.linalg.norm({a}, axis={one}); np.linalg.vector_norm({a}, axis={axes}, ord=3)
{a} / np.sqrt(({a} * {a}).mean({axis}, keepdims=True) + 0.5); {a} / (1 + np.exp(-{a} / 64)); ({a} / 3) ** 3
({a} - {a}.mean({axis}, keepdims=True)) / np.sqrt({a}.var({axis}, keepdims=True) + 1)
np.average({a}, {one}, abs({a}) + 1)
(e := np.exp({a} - {a}.max({axis}, keepdims=True))) / e.sum({axis}, keepdims=True)
{a} / 2 * (1 + np.tanh(0.7978845608028654 * ({a} + 0.044715 * {a} ** 3))); {a} / (1 + np.exp(-{a})) * {b}
{a}[None].mean({axes}, where={b} < 99)
"""

_CHOICES = {
    "op": "+ + + - - * * * / // % & | ^ << >> < <= == != > >=",
    "update": "+ + - * // % & |",
    "unary": "sign floor ceil rint trunc square positive isnan isfinite signbit logical_not fabs reciprocal",
    "binary": "maximum minimum add subtract multiply fmax fmod copysign logical_and logical_xor less gcd heaviside",
    "fold": "sum sum sum max max min prod any all",
    "foldable": "add maximum logical_or logical_xor bitwise_or bitwise_and fmin",
    "n": "0 1 2 3 -1 -2 0.5 2.0 -1.5 300 True",
    "power": "0 1 2 2 3 4 5 2.0 0.5 -1",
    "k": "0 1 -1 2",
    "count": "0 1 1 2 2 4",
    "bit": "0 1",
    "flag": "False True",
    "order": "'C' 'F' 'A' 'K'",
    "norm": "0 1 -1 np.inf -np.inf",
    "mode": "'constant' 'edge' 'reflect' 'symmetric' 'wrap'",
    "integer": "'int8' 'uint16' 'int32' 'int64'",
    "ids": "[0] [-1,0] [1,0,1] [[0],[1]]",
}


def _split(templates):
    return [template.strip() for template in templates.strip().replace("\n", ";").split(";")]


def weight(rows, columns, dtype):
    return (np.arange(rows * columns).reshape(rows, columns) % 3 - 1).astype(dtype)


class _Blanks(dict):
    """Fills a template. The arrays and the axis are chosen once for it, and the rest anew each time."""

    def __init__(self, rng, values):
        self.rng, self.values = rng, values
        self["a"] = self.recent(list(values))
        self.shape = np.shape(values[self["a"]])
        fitting = [name for name, value in values.items() if self.fits(np.shape(value))]
        self["b"], self["c"] = (self.recent(fitting if rng.random() < 0.95 else list(values)) for _ in "bc")

    def recent(self, names):
        return self.rng.choice(names[-2:] if self.rng.random() < 0.5 else names)

    def fits(self, shape):
        return all(m == n or 1 in (m, n) for m, n in zip(shape[::-1], self.shape[::-1], strict=False))

    def __missing__(self, key):
        rng, ndim = self.rng, len(self.shape)
        some = rng.sample(range(ndim), rng.randint(0, ndim))
        axis = -1 if rng.random() < 0.3 else rng.randrange(-ndim, ndim) if ndim else 0
        parts = ["0", "-1", ":", ":", "1:", ":-1", "::2", "::-1", "1::2", "None", "-2::-2"]
        sizes = [*rng.sample(self.shape, rng.randint(0, ndim)), -1]
        computed = {
            "t": repr(rng.choice(TYPES)),
            "axis": axis,
            "one": rng.choice([axis, axis, None]),
            "axes": rng.choice([axis, axis, None, tuple(some)]),
            "permutation": rng.sample(range(ndim), ndim),
            "index": ", ".join([*rng.choice([[], [], ["..."]]), *rng.choices(parts, k=len(some))]) or "()",
            "shape": tuple(rng.sample(sizes, len(sizes))),
            "rows": self["a"] if ndim < 3 else f"{self['a']}.copy()",
            "square": f"weight({self['a']}.shape[-1], {self['a']}.shape[-1], {self['a']}.dtype)",
            "weight": f"weight({self['a']}.shape[-1], {rng.choice([1, 5, 20])}, {self['a']}.dtype)",
        }
        return computed[key] if key in computed else rng.choice(_CHOICES[key].split())


def _is_float(value):
    return "float" in value.dtype.name


def widened(value):
    return value.astype(np.float64) if _is_float(value) else value


def _is_tame(value):
    if (
        not isinstance(value, np.ndarray | np.generic)
        or value.ndim > 5
        or not value.flags.aligned
        or value.dtype == object
    ):
        return False
    return not _is_float(value) or bool(((abs(widened(value)) <= 64) & (widened(value) * 8 % 1 == 0)).all())


@dataclass
class RandomProgram:
    seed: int
    bases: list  # the arrays that own the arguments' memory
    views: list  # how each argument is taken from them
    lines: list = field(default_factory=list)
    results: list = field(default_factory=list)  # names
    inexact: dict = field(default_factory=dict)  # for some of those, the value in float64
    mistakes: list = field(default_factory=list)  # lines whose last one NumPy refuses, and its kind of error

    def arguments(self):
        """New ones, and the arrays that own them."""
        bases = [base.copy() for base in self.bases]
        return [eval(view, {"bases": bases}) for view in self.views], bases

    def source(self, lines=None, results=None):
        parameters = ", ".join(f"x{n}" for n in range(len(self.views)))
        body = [
            *(self.lines if lines is None else lines),
            "seen(locals())",
            f"return {results or ''.join(f'{name}, ' for name in self.results)}",
        ]
        return f"def function({parameters}):\n" + "".join(f"    {line}\n" for line in body)

    def function(self, lines=None, seen=lambda values: None):
        scope = {"np": np, "zj": zj, "weight": weight, "seen": seen}
        exec(self.source(lines, None if lines is None else "locals()"), scope)
        return scope["function"]

    def __str__(self):
        arguments = [
            f"{view}: {x.dtype}{list(x.shape)}" for view, x in zip(self.views, self.arguments()[0], strict=True)
        ]
        return "\n".join([f"seed {self.seed}", *arguments, self.source()])


def _with_arguments(seed, rng, types, sizes):
    shape, bases, views = rng.choices(sizes, k=rng.choice([1, 2, 2, 2, 3])), [], []
    usual = rng.choice(types)
    for _ in range(rng.randint(2, 3)):
        own = shape if rng.random() < 0.7 else [rng.choice([1, n]) for n in shape[rng.randint(0, len(shape)) :]]
        layout = rng.choice(["plain", "plain", "transposed", "inside", "reversed", "every other"])
        room = {"transposed": own[::-1], "inside": [n + 1 for n in own], "every other": [2 * n for n in own]}
        if views and rng.random() < 0.2:  # it overlaps the one before
            views.append(views[-1].replace("1:", ":-1") + rng.choice(["", "", ".T", "[...]"]))
            continue
        dtype = usual if rng.random() < 0.6 else rng.choice(types)
        values = np.random.default_rng([seed, len(bases)]).integers(-4, 5, room.get(layout, own))
        bases.append(np.array(abs(values) if dtype[0] == "u" else values).astype(dtype))
        index = {"inside": "1:, ", "reversed": "::-1, ", "every other": "::2, "}.get(layout, "") * len(own)
        ending = "[()]" if not own and rng.random() < 0.5 else ".T" if layout == "transposed" else f"[{index}...]"
        views.append(f"bases[{len(bases) - 1}]{ending}")
    return RandomProgram(seed, bases, views)


def _values(program, lines):
    with warnings.catch_warnings(action="error"), np.errstate(all="raise"):
        values = program.function(lines)(*program.arguments()[0])
    return {name: value for name, value in values.items() if name != "e"}


def _in_float64(expression, values):
    with warnings.catch_warnings(action="ignore"):
        return eval(expression, {"np": np, "weight": weight} | {name: widened(x) for name, x in values.items()})


def generate(seed, length=10, types=None, sizes=(0, 1, 1, 2, 2, 3, 3, 3, 4, 4, 5, 5, 8, 8, 9, 17, 17, 35)):
    rng = random.Random(seed)
    types = types or rng.choice([TYPES, TYPES, ["float32"] * 5 + ["float64"]])
    program = _with_arguments(seed, rng, types, sizes)
    values, limit = _values(program, []), 8 * max(4000, *(base.size for base in program.bases))
    kinds = [ELEMENTWISE] * 6 + [REDUCTIONS] * 3 + [VIEWS, WRITES] * 4 + [MOVES, MOVES, INDEXING, PRODUCTS]
    kinds += [LAYERS] * 8 * (set(types) <= {"float32", "float64"})
    for _ in range(20 * length):
        if len(program.lines) == length + 2:
            break
        kind = rng.choice(kinds if len(program.lines) < length else [ROUNDED_ONCE, INEXACT])
        pool = {name: value for name, value in values.items() if name[0] != "y"}
        blanks, name = _Blanks(rng, pool), f"{'y' if kind in (ROUNDED_ONCE, INEXACT) else 'v'}{len(program.lines)}"
        if kind is INEXACT:
            blanks["axis"] = blanks["axis"]
            if {values[blanks[key]].dtype.name for key in "ab"} - {"float32", "float64"}:
                continue
        if kind is LAYERS and not (
            blanks.shape and _is_float(values[blanks["a"]]) and values[blanks["a"]].itemsize > 2
        ):
            continue
        text = rng.choice(_split(kind)).format_map(blanks)
        if "np.take(" in text and 0 in blanks.shape:
            continue  # NumPy may then leave a bad index unchecked
        text = f"({text}).copy()" if kind in (INDEXING, PRODUCTS) else text
        lines = [*program.lines, text if kind is WRITES else f"{name} = {text}"]
        try:
            after = _values(program, lines)
        except ERRORS as error:
            if "invalid data type for einsum" not in str(error):  # zenjit's takes bfloat16
                program.mistakes.append((lines, tuple(kind for kind in ERRORS if isinstance(error, kind))))
            continue
        except (Warning, ArithmeticError, AttributeError):
            continue
        if not all(_is_tame(x) and x.size <= limit for key, x in after.items() if key[0] != "y"):
            continue
        if kind is INEXACT:
            program.inexact[name] = _in_float64(text, values)
        elif kind in (REDUCTIONS, PRODUCTS) and not np.array_equal(widened(after[name]), _in_float64(text, values)):
            continue  # NumPy has rounded on the way
        program.lines, values = lines, after
    made = [name for name in values if name[0] != "x"]
    program.results = [name for name in values if name[0] == "y" or name in made[-3:] or rng.random() < 0.2]
    return program
