"""Build the stand-in for CUDA and its libraries, for the torch of this environment.

    python tests/targets/cuda/standin.py FOLDER/libcuda.so.1

With that library in LD_PRELOAD, tensors can be on "cuda", and fxvae's public API runs unpatched.
Triton's JIT, Inductor's launcher, cuDNN's front end and ProcessGroupNCCL are the real ones.
"""

import re
import subprocess
import sys
import sysconfig
from pathlib import Path

SITE = Path(sysconfig.get_path("purelib"))
CALLERS = [SITE / f"torch/lib/lib{name}.so" for name in ("c10_cuda", "torch_cuda", "torch_python")]
HEADERS = SITE / "triton/backends/nvidia/include"


def build(library):
    if missing := [path for path in (*CALLERS, HEADERS) if not path.exists()]:
        sys.exit(f"{missing[0]} is missing. These tests need a CUDA build of torch, with Triton.")
    source = Path(__file__).with_name("runtime.c").read_text()
    symbols = subprocess.check_output(["nm", "-Du", *CALLERS], text=True, timeout=600)
    for name in sorted(set(re.findall(r"U ((?:cuda|cublas)[A-Z]\w+)", symbols))):
        if not re.search(rf"[ *(]{name}[()]", source):
            source += f"NOTHING({name})\n"
    gcc = ["gcc", "-shared", "-fPIC", f"-I{HEADERS}", f"-Wl,-soname,{library.name}", "-xc", "-"]
    subprocess.run([*gcc, "-o", library], input=source, text=True, check=True, timeout=600)


if __name__ == "__main__":
    build(Path(sys.argv[1]))
