"""Values, shapes and modes at the edges, against eager PyTorch."""

import copy
from math import inf, nan

import pytest

torch = pytest.importorskip("torch")
from tests.frontends.torch_tools import compiled, fresh_compiler  # noqa: E402, F401

nn, F = torch.nn, torch.nn.functional


def check(function, *given):
    twins = copy.deepcopy(given)
    torch.manual_seed(1)
    got = compiled(function, fullgraph=True)(*given)
    torch.manual_seed(1)
    torch.testing.assert_close(got, function(*twins), equal_nan=True)


def test_nans_and_infinities():
    def function(x):
        return *x.max(1), x.argmin(), x.softmax(1), x.relu(), x.sign(), x.topk(2).values, x.logsumexp(1)

    check(function, torch.tensor([[1, nan, 3, nan], [-inf] * 4, [inf, 1, 2, inf], [0, 0, -1, 2.5]]))


def test_a_query_that_sees_no_key():
    def function(q, seen):
        masks = seen, torch.where(seen, 0, -inf), ~seen * torch.finfo().min
        return [F.scaled_dot_product_attention(q, q, q, mask) for mask in masks]

    check(function, torch.randn(1, 2, 4, 8), torch.ones(4, 4, dtype=torch.bool).tril(-1))


def test_narrow_types():
    def function(n, u):
        rounded = (u / 7).bfloat16().float()
        return n + u, n // -2, n.div(-3, rounding_mode="trunc"), u - 3, u > -1, u * torch.tensor(300), u.sum(), rounded

    check(function, torch.tensor([-128, -7, 7, 127], dtype=torch.int8), torch.tensor([0, 1, 200, 255]).byte())


def test_no_elements_and_no_axes():
    def function(empty, one):
        return empty.mean(0), empty.T @ empty, empty.softmax(1), one.cumsum(0), *one.max(0), one.add_(1)

    check(function, torch.zeros(0, 4), torch.tensor(3.0))


def test_expanded_and_strided_inputs_and_negative_indices():
    def function(a, b, ids):
        b[ids] = a[:2] * 2
        return a @ b, a.softmax(0), b[ids, ids], b.reshape(-1)

    check(function, torch.randn(1, 4).expand(4, 4), torch.randn(8, 8)[::2, 1::2], torch.tensor([-1, -4]))


def test_training_mode_without_gradients():
    def function(model, x):
        return model(x), model(x), *model.buffers()

    check(function, nn.Sequential(nn.BatchNorm1d(4), nn.Dropout()), torch.randn(6, 4))
