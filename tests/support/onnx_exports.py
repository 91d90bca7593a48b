"""Well-known architectures with random weights, as PyTorch's default exporter writes them: whole, or tiny."""

import numpy as np

VOCABULARY = 1000  # of the feeds, and of the tiny models
_TINY_ENCODER = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}


def feed_for(name, batch, length, tiny=False):
    """`length` is a text's tokens, or an image's side."""
    rng = np.random.default_rng(0)
    ids = rng.integers(0, VOCABULARY, (batch, length))
    if name == "distilbert":
        return {"ids": ids, "mask": np.ones_like(ids)}
    if name == "t5":
        return {"ids": ids, "mask": np.ones_like(ids), "targets": ids[:, :3].copy()}
    if name == "smollm2":
        return decoder_feed(ids, 0, tiny)
    if name.startswith("whisper"):
        sound = {"x": rng.standard_normal((batch, 80, 40 if tiny else 3000), np.float32)}
        return sound if name == "whisper-encoder" else sound | {"targets": ids}
    return {"x": rng.standard_normal((batch, 3, length, length), np.float32)}


def decoder_feed(ids, past, tiny=False):
    layers, heads, dim = (3, 2, 8) if tiny else (30, 3, 64)
    pasts = np.random.default_rng(1).standard_normal((2 * layers, len(ids), heads, past, dim), np.float32)
    mask = np.ones((len(ids), past + ids.shape[1]), np.int64)
    return {"ids": ids, "mask": mask, **{f"past{i}": x for i, x in enumerate(pasts)}}


def _unet(widths):
    """Convolutions, group norms and skips. It goes up by a transposed convolution once, and else by resizing."""
    import torch
    from torch import nn

    def block(inputs, outputs):
        layers = [(nn.Conv2d(n, outputs, 3, padding=1), nn.GroupNorm(4, outputs), nn.SiLU()) for n in (inputs, outputs)]
        return nn.Sequential(*layers[0], *layers[1])

    pairs = list(zip(widths[:0:-1], widths[-2::-1], strict=True))
    down = nn.ModuleList(map(block, [3, *widths], widths))
    growers = [nn.ConvTranspose2d(widths[-1], widths[-1], 2, 2)]
    growers += [nn.Upsample(scale_factor=2, mode=("nearest", "bilinear")[i % 2]) for i in range(len(pairs) - 1)]
    up = nn.ModuleList(block(wide + narrow, narrow) for wide, narrow in pairs)
    parts = nn.ModuleList([down, nn.ModuleList(growers), up, nn.Conv2d(widths[0], 3, 1)])

    def run(parts, x):
        skips = [x := parts[0][0](x)]
        for layer in parts[0][1:]:
            skips.append(x := layer(nn.functional.max_pool2d(x, 2)))
        for grow, layer, skip in zip(parts[1], parts[2], skips[-2::-1], strict=True):
            x = layer(torch.cat([grow(x), skip], 1))
        return parts[3](x)

    return parts, run


def _decode(model, ids, mask, *pasts):
    from transformers import DynamicCache

    cache = DynamicCache()
    for layer in range(len(pasts) // 2):
        cache.update(*pasts[2 * layer : 2 * layer + 2], layer)
        cache.layers[layer].keys, cache.layers[layer].values = pasts[2 * layer : 2 * layer + 2]
    logits = model(ids, attention_mask=mask, past_key_values=cache).logits
    return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))


def _network(name, tiny):
    """A module, and a function of it and the inputs."""
    import transformers as hf

    def small(**sizes):
        return sizes if tiny else {}

    def first(model, *inputs):
        return model(*inputs)[0]

    if name == "distilbert":
        sizes = small(dim=32, n_layers=1, n_heads=2, hidden_dim=64, vocab_size=VOCABULARY)
        return hf.DistilBertModel(hf.DistilBertConfig(**sizes)), first
    if name == "vit":
        return hf.ViTForImageClassification(
            hf.ViTConfig(num_labels=1000, **small(**_TINY_ENCODER, image_size=32))
        ), first
    if name == "resnet50":
        sizes = small(embedding_size=8, hidden_sizes=[32, 64], depths=[1, 1])
        return hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=1000, **sizes)), first
    if name == "mobilenet":
        config = hf.MobileNetV2Config(num_labels=1000, initializer_range=0.12)  # the default makes every value vanish
        return hf.MobileNetV2ForImageClassification(config), first
    if name == "t5":
        sizes = {"vocab_size": VOCABULARY, "d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 1, "num_heads": 2}
        config = hf.T5Config(**sizes, attn_implementation="eager")  # the exporter fails on the default
        return hf.T5ForConditionalGeneration(config), lambda model, *inputs: model(*inputs, use_cache=False)[0]
    if name.startswith("whisper"):
        sizes = small(d_model=48, encoder_layers=1, decoder_layers=1, max_source_positions=20, encoder_ffn_dim=64)
        model = hf.WhisperModel(hf.WhisperConfig(**sizes))
        if name == "whisper-encoder":
            return model.encoder, first
        return model, lambda model, x, targets: model(x, decoder_input_ids=targets, use_cache=False)[0]
    if name == "smollm2":
        sizes = {"hidden_size": 576, "num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3}
        sizes |= {"intermediate_size": 1536, "vocab_size": 49152, "tie_word_embeddings": True}
        few = {"num_hidden_layers": 3, "num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": VOCABULARY}
        return hf.LlamaForCausalLM(hf.LlamaConfig(**sizes | small(**_TINY_ENCODER | few))), _decode
    return _unet([8, 8, 16, 16] if tiny else [32, 64, 128, 256])


def export(name, path, tiny=False):
    """Batches, texts and pasts are of any size."""
    import torch

    torch.manual_seed(0)
    network, run = _network(name, tiny)

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.network = network

        def forward(self, inputs):
            return run(self.network, *inputs)

    side = {"distilbert": 5, "t5": 5, "smollm2": 5, "whisper": 5, "unet": 128}.get(name, 224)
    feed = feed_for(name, 2, min(side, 32) if tiny else side, tiny)
    feed = decoder_feed(feed["ids"], 7, tiny) if name == "smollm2" else feed
    open_axes = {key: (0,) if key == "x" else (0, 2) if x.ndim == 4 else (0, 1) for key, x in feed.items()}
    shapes = [dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in open_axes.values()]
    inputs = [torch.from_numpy(x.copy()) for x in feed.values()]
    torch.onnx.export(Model().eval(), (inputs,), path, input_names=list(feed), dynamic_shapes=[shapes], verbose=False)
