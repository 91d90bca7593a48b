"""ONNX models on zenjit."""
