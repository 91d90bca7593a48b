"""The language that kernels are written in, and the only place that drives Numba. See docs/kernel-language.md."""

from .backend import assembly, compiler_lock, llvm_ir, object_code
from .closures import Bound, Closure, Kernel, Task, Variant, kernel
from .digests import digest
from .frontend import routine
from .loops import Loop, Span, nth_span, spans, unroll
from .records import Bytes, Constant, Record, Table
from .registers import Registers, registers, registers_of
from .words import Late, List, list_at, width_of, words_of
