"""`zenjit.hls4ml` against hls4ml's own `predict`. Each model takes g++ some seconds, so each holds many cases."""

import itertools

import numpy as np
import pytest

from tests.frontends.fixed_point import ROUNDINGS
from tests.support import assert_same_bits
from zenjit.hls4ml import convert

hls4ml, torch = pytest.importorskip("hls4ml"), pytest.importorskip("torch")


def converted(folder, layers, shape=(7,), granularity="name", precisions=None, strategy="Latency", **keywords):
    torch.manual_seed(0)
    network = torch.nn.Sequential(*layers).eval()
    for parameter in network.parameters():
        torch.nn.init.normal_(parameter, std=0.7)
    backend = keywords.setdefault("backend", "Vitis")
    config = hls4ml.utils.config_from_pytorch_model(network, shape, granularity=granularity, backend=backend)
    config["Model"]["Strategy"] = strategy
    for own, precision in zip(config.get("LayerName", {}).values(), precisions or (), strict=False):
        own["Precision"].update(precision)
    return hls4ml.converters.convert_from_pytorch_model(network, hls_config=config, output_dir=str(folder), **keywords)


def assert_same_predictions(model, rng):
    predict, x = convert(model), rng.normal(0, 3, (500, 7))
    x[:100] = np.round(x[:100] * 128) / 128  # ties
    x[0] = 1e-30, -1e-30, 1e30, -1e30, np.inf, -np.inf, -0.0
    model.compile()
    assert len(np.unique(model.predict(x))) > 40
    for samples in x, x.astype(np.float32), x[1]:
        assert_same_bits(predict(samples), model.predict(samples))


def mlp():
    return torch.nn.Linear(7, 12), torch.nn.ReLU(), torch.nn.Linear(12, 5)


def test_inferred_precisions(tmp_path, rng):
    assert_same_predictions(converted(tmp_path, mlp(), precisions=[{}, {}, {"result": "fixed<16,6>"}]), rng)


def test_one_precision_for_all_with_streams_and_reuse(tmp_path, rng):
    """Its accumulators round each product."""
    how = {"granularity": "model", "strategy": "Resource", "backend": "Vivado", "io_type": "io_stream"}
    assert_same_predictions(converted(tmp_path, mlp(), **how), rng)


def test_every_mode(tmp_path, rng):
    overflows = itertools.cycle(["SAT,0", "SAT_SYM,0", "WRAP,2", "SAT_ZERO,0", "WRAP,0"])
    layers, precisions = [], [{"result": "fixed<10,4,RND_CONV,SAT_SYM>"}]
    for n, rounding in enumerate(ROUNDINGS):
        modes = f"{rounding},{next(overflows)}"
        layers += [torch.nn.Linear(7, 7), torch.nn.ReLU()]
        precisions.append(
            {"weight": f"fixed<7,1,{modes}>", "bias": f"fixed<5,1,{modes}>", "result": f"fixed<11,4,{modes}>"}
        )
        precisions.append({"result": f"{'u' * (n % 2)}fixed<{16 if n == 1 else 8},3,{rounding},{next(overflows)}>"})
    layers.append(torch.nn.Linear(7, 7))
    precisions.append({"weight": "int<2>", "bias": "int<4>", "result": "int<7>"})
    layers.append(torch.nn.Linear(7, 7))
    precisions.append({"weight": "ufixed<16,1,RND,SAT>"})
    assert_same_predictions(converted(tmp_path, layers, precisions=precisions), rng)


def test_refusals_name_the_layer(tmp_path):
    layers = torch.nn.Flatten(), torch.nn.Linear(6, 4), torch.nn.Tanh(), torch.nn.Softmax(-1)
    model = converted(tmp_path, layers, (2, 3), precisions=[{}, {}, {"weight": "fixed<20,4>"}])
    with pytest.raises(NotImplementedError) as caught:
        convert(model)
    _, wide, tanh, softmax = str(caught.value).splitlines()
    assert "_1 (Dense): its weight is" in wide and "tanh is not" in tanh and "Softmax is not" in softmax
