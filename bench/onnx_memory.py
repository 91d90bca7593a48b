"""`python -m bench.onnx_memory` prints the peak memory of a process that loads ViT-B from ONNX and runs it once."""

import subprocess
import sys

from bench.families.onnx_exports import exported

BAR = 500  # MiB
# Linux only. `ru_maxrss` would start from the parent's peak.
CHILD = """
import sys, numpy, {0}
{0}.InferenceSession(sys.argv[1]).run(None, dict(x=numpy.ones((1, 3, 224, 224), "float32")))
print(next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmHWM")) // 1024)
"""

if __name__ == "__main__":
    path = exported("vit")
    for module in ("zenjit.onnx", "zenjit.onnx", "onnxruntime"):  # the first may have to compile kernels
        peak = subprocess.check_output([sys.executable, "-c", CHILD.format(module), path], text=True)
        print(f"{module}: {int(peak)} MiB")
    print(f"the bar: {BAR} MiB")
