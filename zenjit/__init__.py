"""JIT-compiled deep-learning operators for NumPy."""

from . import _progress, formats, genomics, integer, post, simd, testing
from ._arrays import asarray, bfloat16, to_torch
from ._inspection import *
from ._ops.attention import *
from ._ops.convolution import *
from ._ops.elementwise import *
from ._ops.experts import *
from ._ops.norms import *
from ._ops.products import *
from ._ops.quantization import *
from ._ops.transformer import *
from ._options import *
from ._packed import *
from ._profiler import recording as _recording
from ._profiler.recording import profile
from ._storage import *
from ._weight_cache import weight_cache
from .dispatch import tracing as _tracing

__version__ = "0.1.0"

_tracing.verbose_listener = _recording.log_record
_progress.install()
