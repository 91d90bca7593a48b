"""The vector vocabulary that kernels are written in: the only place that knows an instruction or a CPU's features."""

from . import floats, integers, powers, trigonometry
from .arithmetic import (
    at_least,
    at_most,
    bits,
    ceil_div,
    clamp,
    convert,
    copysign,
    fma,
    maximum,
    minimum,
    rint,
    round_up,
    splat,
    sqrt,
    where,
    zeros,
)
from .control import fold, fold_while, local, loop
from .conversion import decode_minifloat
from .dtypes import ELEMENTS, FLOAT8, FLOATS, INTEGERS, is_float, itemsize
from .elementary import erf, erfc_of_magnitude, exp, exp_normal, expm1, expm1_normal, log, log1p, tanh
from .generic import halves
from .lanewise import (
    any_lane,
    first_lanes,
    interleave,
    join,
    largest,
    reduce,
    smallest,
    split,
    total,
    totals,
    transpose,
)
from .memory import CACHE_LINE, address, advance, gather, load, load_as, pointer, prefetch, store, stream
from .special import (
    broadcast,
    byte_of,
    dot_alike_bytes,
    dot_bfloat16,
    dot_byte_blocks,
    dot_bytes,
    dot_floats,
    dot_small_bytes,
    dot_words,
    fence,
    lookup,
    pause,
    pinned,
    saturated_bytes,
    swap_float_mode,
    truncated,
)
from .system import atomic_add, atomic_load, atomic_replace, atomic_store, atomic_swap, call_c
from .targets import Target, lanes, target
from .tiers import TIERS
from .values import Pointer, Value, branch, constant, shuffle
