"""`torch.compile(model, backend="zenjit")`. PyTorch finds it through an entry point, so there is nothing to import."""
