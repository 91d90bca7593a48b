"""A `QuantizedArray`'s codes, packs and row decoder."""

from __future__ import annotations

import copy
import pickle

import numpy as np

import zenjit as zj
from tests.api.test_quantized_array import equal, samples
from tests.support import f64, normal
from zenjit._call import Operator, call
from zenjit.dispatch.planners.quantization import Quantized, row_decoder
from zenjit.kernels.lang import Bytes, Task, kernel
from zenjit.kernels.quant.signatures import DecodeRow


@kernel(Task)
def each_row(index: int, scratch: Bytes, /, out: Bytes, stride: int, decode: DecodeRow):
    decode(index, out + index * stride)


def test_rows_decode_one_at_a_time(rng):
    def planner(plan, layout, *arrays):
        out, decode = plan.result(layout.shape, "float32"), row_decoder(plan, Quantized(layout, *arrays), "float32")
        plan.phase(each_row.bind(out=out, stride=4 * out.shape[-1], decode=decode), out.size // out.shape[-1], 1)

    for q in samples(rng):
        equal(call(Operator("rows", "q", planner), (q._layout,), None, *q._arrays), np.asarray(q))


def test_codes_of_a_byte_each(rng):
    codes = rng.integers(-8, 8, (4, 65)).astype("int4")
    q = zj.QuantizedArray(codes, np.ones((4, 3)), block_size=32)
    equal(q._byte_codes(), codes.astype(np.int8), strict=True)
    equal(q.T._byte_codes(), codes.astype(np.int8).T)
    trusted = zj.QuantizedArray._trusted(q._byte_codes(), np.array(2, "f4"), code_type="int4")
    equal(np.asarray(trusted), 2 * f64(codes))


def test_pickles_without_its_packs(rng):
    for q in samples(rng):
        q._packs["key"] = lambda: None
        for twin in (pickle.loads(pickle.dumps(q)), copy.deepcopy(q)):
            assert not twin._packs


def test_a_product_keeps_its_pack(rng):
    q = zj.quantize(normal(rng, (5, 32)), block_size=-1)
    zj.matmul(normal(rng, (3, 32)), q.T)
    assert q.T._packs
