"""`torch.compile(model, backend="zenjit", options={...})` runs a model's inference on zenjit's kernels.

PyTorch finds the backend through an entry point, so there is nothing to import. The keys of `options` are:

- `precision`: as the operators' keyword, for products, convolutions and attention.
- `weights`: "int8" or "int4" quantizes the weights of linear layers. The model keeps its own.
- `block_size`: the weights along K that share a scale, or -1 for a row. By default 32 for int4, and a row for int8.
- `quantize_input`: round those layers' inputs to int8 as they run, and multiply integers.
"""
