"""ResNet-50 on zenjit, with the weights of timm/resnet50.a1_in1k.

`python notebooks/models/resnet.py` classifies scikit-image's photographs in each precision, and compares the logits
with PyTorch's. It needs huggingface_hub, pillow, scikit-image and torch.
"""

import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

import zenjit as zj

CHECKPOINT = "timm/resnet50.a1_in1k"
BLOCKS = (3, 4, 6, 3)  # of each stage
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # of ImageNet's red, green and blue
PHOTOGRAPHS = (
    "chelsea.png",
    "coffee.png",
    "rocket.jpg",
    "astronaut.png",
    "motorcycle_left.png",
    "camera.png",
    "clock_motion.png",
    "coins.png",
)

Weights = Mapping[str, np.ndarray]


def download() -> Weights:
    from huggingface_hub import hf_hub_download

    return zj.load(hf_hub_download(CHECKPOINT, "model.safetensors"))


def photographs(names: tuple[str, ...] = PHOTOGRAPHS) -> np.ndarray:
    """[N, 224, 224, 3], cropped and normalized as the checkpoint expects."""
    from PIL import Image, ImageOps
    from skimage import data_dir

    def crop(name: str) -> Image.Image:
        image = ImageOps.fit(Image.open(f"{data_dir}/{name}").convert("RGB"), (236, 236), Image.Resampling.BICUBIC)
        return ImageOps.crop(image, 6)

    pixels = np.stack([crop(name) for name in names]) / 255
    return ((pixels - MEAN) / STD).astype(np.float32)


def norm_of(name: str) -> str:
    """The batch norm that follows a convolution."""
    return name.replace("conv", "bn").replace("downsample.0", "downsample.1")


def folded(weights: Weights) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Each convolution's [KH, KW, C, C_out] filter and bias, with its batch norm folded in."""
    layers = {}
    for name in (key.removesuffix(".weight") for key, array in weights.items() if array.ndim == 4):
        gain, shift, mean, var = (
            weights[f"{norm_of(name)}.{p}"] for p in ("weight", "bias", "running_mean", "running_var")
        )
        factor = gain / np.sqrt(var + 1e-5)
        layers[name] = weights[f"{name}.weight"].transpose(2, 3, 1, 0) * factor, shift - mean * factor
    return layers


def features(x: Any, conv: Callable[..., Any], max_pool: Callable[[Any], Any]) -> Any:
    """The network up to its last pool. `conv(name, x, stride, relu, residual)` runs one layer."""
    x = max_pool(conv("conv1", x, 2, True, None))
    for stage, blocks in enumerate(BLOCKS, 1):
        for block in range(blocks):
            name, stride = f"layer{stage}.{block}", 2 if stage > 1 and block == 0 else 1
            residual = x if block else conv(f"{name}.downsample.0", x, stride, False, None)
            x = conv(f"{name}.conv1", x, 1, True, None)
            x = conv(f"{name}.conv2", x, stride, True, None)
            x = conv(f"{name}.conv3", x, 1, True, residual)
    return x


class ResNet50:
    """Logits from [N, H, W, 3] images. `dtype` is "float32", "bfloat16" or "int8".

    int8 quantizes each layer's input on the fly, with a scale for each image. With `calibration` images it takes
    fixed scales from them instead, and the activations stay 8 bits wide between layers. `largest` bounds the
    filters' codes: up to 64, a CPU without VNNI has a quicker step for them.
    """

    def __init__(
        self, weights: Weights, dtype: str = "float32", calibration: np.ndarray | None = None, largest: int = 127
    ) -> None:
        if calibration is not None and dtype != "int8":
            raise ValueError(f"calibration applies to int8, but dtype is {dtype!r}")
        self.floats = "float32" if dtype == "int8" else dtype
        self.dynamic = dtype == "int8" and calibration is None
        self.layers = {}
        for name, (weight, bias) in folded(weights).items():
            weight = (
                zj.quantize(weight, axis=3, scale=abs(weight).max((0, 1, 2)).clip(1e-30) / largest)
                if dtype == "int8"
                else weight.astype(dtype)
            )
            self.layers[name] = zj.prepack(weight, "conv2d"), bias
        self.classifier = zj.prepack(weights["fc.weight"].astype(self.floats)), weights["fc.bias"]
        self.quantizers: dict[str, list[Any]] = {}
        self.input: tuple[Any, ...] = ()  # the scale and the zero point of a static model's images
        if calibration is not None:
            self.input = zj.quant_params(calibration, "uint8", include_zero=True)
            self.features(calibration, self.calibrate)

    def conv(self, name: str, x: Any, stride: int, relu: bool, residual: Any) -> Any:
        weight, bias = self.layers[name]
        steps = ([] if residual is None else [zj.post.add(residual)]) + ["relu"] * relu + self.quantizers.get(name, [])
        padding = weight.shape[0] // 2
        return zj.conv2d(x, weight, bias, stride=stride, padding=padding, post_ops=steps, quantize_input=self.dynamic)

    def calibrate(self, name: str, *arguments: Any) -> np.ndarray:
        y = self.conv(name, *arguments)
        self.quantizers[name] = [zj.post.quantize(*zj.quant_params(y, "uint8", include_zero=True), "uint8")]
        return y

    def features(self, images: np.ndarray, conv: Callable[..., Any]) -> np.ndarray:
        max_pool = partial(zj.max_pool2d, kernel_size=3, stride=2, padding=1)
        if self.input:
            x = features(zj.quantize(images, "uint8", scale=self.input[0], zero_point=self.input[1]), conv, max_pool)
        else:
            x = features(images.astype(self.floats, copy=False), conv, max_pool)
        return zj.dequantize(x) if isinstance(x, zj.QuantizedArray) else x

    @zj.jit
    def __call__(self, images: np.ndarray) -> np.ndarray:
        x = self.features(images, self.conv)
        return zj.linear(zj.avg_pool2d(x, x.shape[1:3])[:, 0, 0], *self.classifier, dtype="float32")


def in_pytorch(weights: Weights, images: np.ndarray) -> np.ndarray:
    """The logits from PyTorch, with the batch norms left unfolded."""
    import torch
    from torch.nn import functional

    tensors = {name: torch.tensor(array) for name, array in weights.items()}

    def conv(name: str, x: Any, stride: int, relu: bool, residual: Any) -> Any:
        weight = tensors[f"{name}.weight"]
        norm = (tensors[f"{norm_of(name)}.{p}"] for p in ("running_mean", "running_var", "weight", "bias"))
        y = functional.batch_norm(functional.conv2d(x, weight, None, stride, weight.shape[-1] // 2), *norm)
        y = y if residual is None else y + residual
        return y.relu() if relu else y

    x = features(torch.tensor(images).permute(0, 3, 1, 2), conv, lambda x: functional.max_pool2d(x, 3, 2, 1))
    return functional.linear(x.mean((2, 3)), tensors["fc.weight"], tensors["fc.bias"]).numpy()


def main() -> None:
    weights, images = download(), photographs()
    expected = in_pytorch(weights, images)
    print("ImageNet classes:", *(f"{name} {best}" for name, best in zip(PHOTOGRAPHS, expected.argmax(1), strict=True)))
    others = photographs(
        ("ihc.png", "retina.jpg", "hubble_deep_field.jpg", "motorcycle_right.png", "brick.png", "grass.png")
    )
    for label, *how in [
        ("float32", "float32"),
        ("bfloat16", "bfloat16"),
        ("int8, dynamic", "int8"),
        ("int8, static", "int8", others),
    ]:
        model = ResNet50(weights, *how)
        logits, start = model(images), time.perf_counter()
        model(images)
        milliseconds, error = 1e3 * (time.perf_counter() - start) / len(images), logits - expected
        same = (logits.argmax(1) == expected.argmax(1)).sum()
        print(
            f"{label:14} logits off by {abs(error).max():.2g} at most, {np.sqrt(np.mean(error**2)):.2g} RMS; "
            f"same class for {same} of {len(images)}; {milliseconds:.0f} ms an image"
        )


if __name__ == "__main__":
    main()
