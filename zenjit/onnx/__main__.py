"""`python -m zenjit.onnx` prints the table of supported operators."""

from ._support import support_table

if __name__ == "__main__":
    print(support_table())
