"""A user's kernel in zenjit's own log."""

from zenjit._tools.profiler.read_zenjit import ZenjitReader


def test_a_kernel_with_an_operators_name_is_not_replayed_as_that_operator():
    line = "op=softmax,shapes=3x8:3x8,dtypes=float32:float32,dims={},flops=0,kernel=k,isa=avx2,cache=hit,threads=1"
    assert ZenjitReader().parse(line.format("width:8")).problem
    assert ZenjitReader().parse(line.format("tasks:3")).problem is None
