"""The backend of `torch.compile`: inputs, outputs, parameters, options, and what stays in PyTorch."""

import copy
import gc
import logging
import warnings
import weakref

import pytest

import zenjit as zj

torch = pytest.importorskip("torch")
from tests.frontends.torch_tools import compiled, fresh_compiler, steps_of  # noqa: E402, F401
from zenjit._tensors.packed import PackedWeight  # noqa: E402
from zenjit.torch import _aliases, _backend, _parameters  # noqa: E402

nn, close = torch.nn, torch.testing.assert_close


def mlp():
    return nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64), nn.BatchNorm1d(64)).eval()


@pytest.fixture
def packs(monkeypatch):
    """The shapes of the weights that get packed."""
    shapes, make = [], PackedWeight.__init__

    def counting(self, weight, *more, **keywords):
        shapes.append(weight.shape)
        make(self, weight, *more, **keywords)

    monkeypatch.setattr(PackedWeight, "__init__", counting)
    return shapes


def test_new_sizes_pack_nothing(packs):
    model = mlp()
    fast = compiled(model)
    for rows in (8, 24, 17, 8):
        x = torch.randn(rows, 64)
        close(fast(x), model(x))
    assert sorted(packs) == [(64, 128), (128, 64)]
    assert steps_of(fast, x) == ["linear", "linear"]


CHANGES = {
    "in place": lambda model: model[0].weight[3, 5].add_(4),
    "through data": lambda model: model[0].weight.data.mul_(2),
    "one element through data": lambda model: model[0].weight.data[3, 5].add_(4),
    "a row through data": lambda model: model[2].weight.data[7].zero_(),
    "a bias through NumPy": lambda model: model[0].bias.detach().numpy()[1:2].fill(3),
    "one statistic through data": lambda model: model[3].running_mean.data[1].add_(1),
    "declared": lambda model: (
        model[0].weight.detach().numpy()[3, 5:6].fill(-4),
        torch.autograd.graph.increment_version(model[0].weight),
    ),
    "new data": lambda model: setattr(model[2].weight, "data", torch.randn(64, 128) / 9),
    "replaced": lambda model: setattr(model[0], "weight", nn.Parameter(torch.randn(128, 64) / 9)),
    "loaded": lambda model: model.load_state_dict(mlp().state_dict()),
    "assigned": lambda model: model.load_state_dict(mlp().state_dict(), assign=True),
    "bias": lambda model: model[0].bias.add_(1),
    "statistics": lambda model: model[3].running_mean.add_(1),
}


def test_changed_parameters_are_noticed(packs):
    model, x = mlp(), torch.randn(8, 64)
    fast = compiled(model)
    before = fast(x)
    for name, change in CHANGES.items():
        packs.clear()
        change(model)
        after = fast(x)
        close(after, model(x), msg=name)
        assert not torch.allclose(before, after), name
        assert len(packs) == {"in place": 1, "a row through data": 1, "bias": 0}.get(name, len(packs))
        before = after


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_data_that_is_kept_is_followed_and_reading_it_packs_nothing(packs, mode):
    model, x = mlp(), torch.randn(8, 64)
    fast = compiled(model)
    with mode():
        fast(x)
        row = model[0].weight.data[3]
        model[2].weight.data.sum()
        fast(x)
        assert len(packs) == 2
        for column in (5, 6):
            row[column] = 4
            close(fast(x), model(x))
    assert len(packs) == 4
    memory = weakref.ref(model[0].weight.untyped_storage())
    del row
    model[0].weight.data = torch.zeros(128, 64)
    torch.compiler.reset()
    gc.collect()
    assert memory() is None and not _aliases._living


def test_data_inside_a_compiled_function():
    def function(layer, x):
        layer.weight.data[3, 5] += 1
        return layer(x) + layer.bias.data

    layer, x = nn.Linear(64, 128), torch.randn(8, 64)
    twin, plain, fast = copy.deepcopy(layer), compiled(layer), compiled(function, fullgraph=True)
    for _ in range(2):
        close(plain(x), twin(x))
        close(fast(layer, x), function(twin, x))


def test_parameters_made_in_inference_mode():
    with torch.inference_mode():
        model, x = mlp(), torch.randn(8, 64)
        fast = compiled(model)
        close(fast(x), model(x))
        model[0].weight.mul_(2)
        close(fast(x), model(x))
        model[0].weight[3, 5] = 4
        model[0].weight.data = model[0].weight.data.clone()
        close(fast(x), model(x))


def test_instances_share_a_graph_and_die_with_their_packs(packs):
    first, second, x = mlp(), mlp(), torch.randn(8, 64)
    state = copy.deepcopy(first.state_dict())
    fast = compiled(lambda model, x: model(x))
    for model in (first, second, first, second):
        close(fast(model, x), model(x))
    assert len(packs) == 4
    close(first.state_dict(), state, rtol=0, atol=0)
    address, weight = second[0].weight.data_ptr(), weakref.ref(second[0].weight)
    del model, second
    gc.collect()
    assert weight() is None and address not in [key[0] for key in _parameters._editions]


def test_inputs_are_written_as_in_eager():
    def function(a, b, cache, place):
        old = a.clone()
        a.copy_(b)
        b.copy_(old)
        b[1].mul_(2)
        cache.index_copy_(0, place, a[:1] + 1)
        return old, cache.sum(0)

    given = [torch.randn(3, 8), torch.randn(8, 3).T, torch.randn(5, 8), torch.tensor([2])]
    twins, version = copy.deepcopy(given), given[0]._version
    close(compiled(function)(*given), function(*twins))
    close(given, twins)
    assert given[0]._version > version


def test_inputs_that_overlap():
    def function(a, b):
        a.add_(1)
        return a + b

    x = torch.arange(9.0)
    twin = x.clone()
    close(compiled(function)(x[:8], x[1:]), function(twin[:8], twin[1:]))
    close(x, twin)


@pytest.mark.parametrize("dynamic", [False, True])
def test_outputs_have_eagers_strides_and_aliases(dynamic):
    def function(x):
        y = x.permute(0, 2, 1) * 2
        return x[1:, 2], y, y[0].T, y.clone(), (x + 1).expand(2, -1, -1, -1), torch.zeros(3), torch.zeros(3), x.sum()

    x = torch.randn(3, 4, 5)
    fast = compiled(function, dynamic=dynamic)
    got, want = fast(x), function(x)
    close(got, want, check_stride=True)
    for outputs in (got, want):
        memory = [tensor.untyped_storage().data_ptr() for tensor in (x, *outputs)]
        assert [memory.index(address) for address in memory] == [0, 0, 2, 2, 4, 5, 6, 7, 8]
    got[5].add_(1)
    assert not fast(x)[5].any()


def test_what_zenjit_lacks_stays_in_pytorch_in_one_part(caplog):
    def function(x):
        y = (x * 2).sort().values + torch.fft.rfft(x + 1, 14).abs()
        return y + torch.lgamma(x.abs() + 1) + torch.rand(8)

    x, fast = torch.randn(4, 8), compiled(function)
    with caplog.at_level(logging.INFO, "zenjit.torch"):
        fast(x)
    results = [torch.manual_seed(1) and each(x) for each in (fast, function)]
    close(*results)
    assert steps_of(fast, x).count("python") == 1
    assert "1 x aten.sort.default: zenjit has no such operator" in caplog.text and "random" in caplog.text


def test_arguments_that_zenjit_refuses_stay_in_pytorch(caplog):
    def function(x):
        return nn.functional.max_pool2d(x + 1, 2, return_indices=True)

    x = torch.randn(1, 8, 6, 6)
    with caplog.at_level(logging.INFO, "zenjit.torch"):
        close(compiled(function)(x), function(x), check_stride=True)
    assert "max_pool2d_with_indices.default: zenjit gives only its first result" in caplog.text


def test_shapes_that_depend_on_data():
    def function(x):
        y = x * 2
        return y[y > 0].exp() + 1, y.max() * (x > 0).sum().item()

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True):
        fast = compiled(function, fullgraph=True)
        for x in torch.randn(3, 4, 8):
            close(fast(x), function(x))


def test_numbers_that_change():
    def function(x, count, factor):
        return x[:, :count].sum(1) * factor + count

    x, fast = torch.randn(4, 8), compiled(function)
    for count, factor in ((2, 0.5), (3, 1.5), (5, -2.0), (3, 4.0)):
        close(fast(x, count, factor), function(x, count, factor))


def test_an_index_out_of_range_raises():
    table = nn.Embedding(10, 64)
    with pytest.raises((IndexError, ValueError), match="10"):
        compiled(table)(torch.tensor([3, 10]))


def test_gradients_are_pytorchs_after_one_warning():
    model, x = mlp(), torch.randn(8, 64)
    _backend._warn_of_gradients.cache_clear()
    with torch.enable_grad(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fast = compiled(model)
        for rows in (8, 4):
            close(*(torch.autograd.grad(each(x[:rows]).sum(), model[0].weight) for each in (fast, model)))
    assert sum("gradients" in str(warning.message) for warning in caught) == 1
    assert steps_of(fast, x) == ["linear", "linear"]


@pytest.mark.parametrize(
    ("options", "low", "high"),
    [
        ({"precision": "bf16"}, 1e-4, 1e-2),
        ({"precision": "fast"}, 0, 1e-2),
        ({"weights": "int8"}, 1e-4, 1e-2),
        ({"weights": "int4", "block_size": 32, "quantize_input": True}, 1e-2, 0.15),
    ],
)
def test_options(options, low, high):
    model, x = mlp(), torch.randn(32, 64)
    assert low <= (compiled(model, options=options)(x) - model(x)).norm() / model(x).norm() < high


def test_quantized_weights_are_those_of_quantize():
    layer, x = nn.Linear(64, 128), torch.randn(32, 64)
    want = zj.linear(x, zj.quantize(layer.weight, "int4", block_size=16), layer.bias)
    close(compiled(layer, options={"weights": "int4", "block_size": 16})(x), zj.to_torch(want))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weight": "int8"}, "'weight'; zenjit's are precision"),
        ({"weights": "int3"}, "weights"),
        ({"precision": "int8"}, "precision must be"),
        ({"quantize_input": True}, "for quantized weights"),
        ({"weights": "int4", "block_size": 0}, "block_size"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(Exception, match=message):
        compiled(mlp(), options=options)(torch.randn(8, 64))


def test_inductors_freezing_changes_nothing(packs):
    """zentorch's users have it set, and PyTorch then hands over parameters in another way."""
    import torch._inductor.config as inductor

    model, x = mlp(), torch.randn(8, 64)
    with inductor.patch(freezing=True):
        fast = compiled(model)
        fast(x)
        model[0].weight.mul_(2)
        close(fast(x), model(x))
    assert len(packs) == 3


def test_autocast():
    model, x = mlp(), torch.randn(8, 64)
    with torch.autocast("cpu"):
        close(compiled(model)(x), model(x), atol=0.02, rtol=0.02)
