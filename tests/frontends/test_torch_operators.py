"""ATen's operators against eager PyTorch, several to a graph. None may stay in PyTorch."""

import pytest

import zenjit as zj

torch = pytest.importorskip("torch")
from tests.frontends.torch_tools import compiled, fresh_compiler, steps_of  # noqa: E402, F401

nn, F = torch.nn, torch.nn.functional


def arithmetic(x, n):
    return [
        torch.add(x, n, alpha=2) * 0.5 - (1 - x) / (n + 20),
        torch.div(n, 3, rounding_mode="trunc") + n // 3 * 10 + n % 3 * 100 + n.fmod(3) * 1000 + (n << 2) + n**2,
        n / 4 + x.sign() + x.round() + x.clamp(-0.5, 0.5) + x.abs() ** 1.5 + (x * x + 1) ** -0.5 + 2**x,
        (n > 0.5) & ~(x <= 0) | torch.logical_xor(n, x > 1),
        torch.where(x > 0, n, 0.5).masked_fill(n == 2, -3).to(torch.int32),
        F.elu(x, 2)
        + F.leaky_relu(x, 0.2)
        + F.relu6(x * 4)
        + F.hardsigmoid(x)
        + F.softplus(x)
        + F.gelu(x, approximate="tanh"),
    ]


def reductions(x, n):
    return [
        x.sum((0, 2)) + x.mean((0, -1)) + x.var((0, 2), correction=0) + x.amax((0, 2)) + x.std(),
        *x.max(1),
        (n > 0).sum() + n.argmin() + n.max(),
        (n > 7).any(-1) | (n > -7).all(-1),
        n.cumsum(1),
        F.normalize(x, dim=-1) + x.logsumexp(-1, True) + x.log_softmax(1),
        *x.topk(2),
    ]


def moves(x, n):
    y, ids = x.clone(), n.abs() % 4
    y[:, 1] = 5
    y[0, :, ::2] += x[1, :, 1::2]
    y[y > 6] = 0
    return [
        y,
        torch.cat([x.flip(1), x.roll(3, 2), n], 1).tril(),
        torch.stack(x.chunk(2, -1)).repeat(1, 2, 1, 1),
        x.gather(1, ids[:, :2, :5]),
        x[:, ids[0, 0], 2] + x.index_select(1, ids[1, 0])[..., 0],
        x.scatter_add(1, ids, x) + x.scatter(1, ids[:, :1], 9.0),
        F.pad(x, (2, -1, 1, 0), value=3),
        F.pad(x, (3, 2), "reflect"),
        x.unfold(2, 3, 2).sum(-1),
        (x.transpose(0, 1) * 2).as_strided((3, 3), (8, 2), 1) + 1,
        (x + 1)[1].as_strided((2, 2), (1, 3), 5) * (x + 2)[1, 1:].as_strided((2, 2), (1, 3)),
    ]


def products(x, n):
    q = x.view(2, 2, 2, 8)
    return [
        torch.einsum("bij,bkj->bik", x, x) + torch.baddbmm(x[..., :4], x, x.mT, beta=2, alpha=0.5),
        F.scaled_dot_product_attention(q, x[:, None], x[:, None], is_causal=True, enable_gqa=True),
        F.scaled_dot_product_attention(q, q, q, n[0, :2, :2] > 0),
    ]


@pytest.mark.parametrize("function", [arithmetic, reductions, moves, products])
def test_operators(function):
    given = torch.randn(2, 4, 8), torch.randint(-9, 10, (2, 4, 8))
    fast = compiled(function, fullgraph=True)
    torch.testing.assert_close(fast(*given), function(*given), check_stride=True)
    assert not [step.name + ": " + step.why for step in zj.explain(fast, *given).steps if step.op == "python"]


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.GroupNorm(4, 16), nn.SiLU())
        self.middle = nn.Sequential(
            nn.MaxPool2d(2), nn.Conv2d(16, 16, 3, padding=1), nn.InstanceNorm2d(16, affine=True)
        )
        self.up = nn.ConvTranspose2d(16, 16, 2, 2)
        self.last = nn.Conv2d(48, 16, 1)

    def forward(self, x):
        skip = self.down(x)
        low = self.middle(skip)
        y = self.last(torch.cat([skip, self.up(low), F.interpolate(low, scale_factor=2.0, mode="bilinear")], 1))
        return y, F.interpolate(y, (5, 7)), F.adaptive_avg_pool2d(y, 2)


def test_a_unet_at_changing_sizes():
    model = UNet().eval()
    fast = compiled(model)
    for x in (torch.randn(2, 3, 16, 16), torch.randn(3, 3, 12, 20).to(memory_format=torch.channels_last)):
        torch.testing.assert_close(fast(x), model(x), check_stride=True, atol=2e-5, rtol=1e-5)
    steps = steps_of(fast, x)
    assert "python" not in steps and steps.count("resize") == 2 and "conv_transpose2d" in steps


@pytest.mark.parametrize("norm_first", [False, True])
def test_pytorchs_own_transformer(norm_first):
    layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True, norm_first=norm_first).eval()
    x, padding = torch.randn(2, 9, 64), torch.arange(9) >= torch.tensor([[9], [5]])

    def function(x):
        return layer(x, src_key_padding_mask=padding), *layer.self_attn(x, x, x, padding)

    fast = compiled(function)
    torch.testing.assert_close(fast(x), function(x))
    steps = steps_of(fast, x)
    assert "python" not in steps and steps.count("attention") >= 1
