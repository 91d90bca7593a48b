"""JIT-compiled deep-learning operators for NumPy."""

from . import formats, integer, post
from ._arrays import asarray, bfloat16, to_torch
from ._ops.elementwise import *
from ._ops.norms import *
from ._ops.quantization import *
from ._ops.transformer import *
from ._ops.products import *
from ._options import *
from ._packed import *
from ._weight_cache import weight_cache
from ._storage import *

__version__ = "0.1.0"
