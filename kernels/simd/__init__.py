"""The vector vocabulary that kernels are written in: the only place that knows LLVM IR or an instruction's name."""

from .arithmetic import (
    at_least,
    at_most,
    bits,
    clamp,
    convert,
    copysign,
    fma,
    maximum,
    minimum,
    rint,
    splat,
    sqrt,
    where,
    zeros,
)
from .control import Variable, branch, fold, loop
from .conversion import decode_minifloat
from .dot import byte_of, dot_bfloat16, dot_bytes, dot_small_bytes, dot_words, halves, pinned
from .dtypes import ELEMENTS, FLOAT8, FLOATS, INTEGERS, is_float, itemsize
from .elementary import erf, erfc_of_magnitude, exp, exp_normal, expm1, log, log1p, tanh
from .lanewise import (
    any_lane,
    first_lanes,
    interleave,
    join,
    largest,
    lookup,
    reduce,
    smallest,
    split,
    total,
    totals,
    transpose,
)
from .lowering import Closure, Kernel, Table, generator, kernel, routine
from .memory import CACHE_LINE, address, advance, gather, load, load_as, pointer, prefetch, store, stream
from .staging import local, staged
from .system import atomic_add, atomic_load, atomic_swap, call, call_c, fence, pause, swap_float_mode
from .target import TIERS, Target
from .values import Pointer, Value, constant, shuffle
from .values import target as current_target
