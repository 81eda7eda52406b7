"""Unpack the pinned torch-npu wheel, and build the libraries that let it load without CANN.

    python tests/targets/ascend/unpack.py FOLDER

The wheel is not installed, because without CANN it would break ``import torch``. Afterwards
FOLDER/site belongs on PYTHONPATH, and FOLDER/lib on LD_LIBRARY_PATH.
"""

import hashlib
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

REQUIREMENT = "torch-npu==2.13.0"
WHEEL = "torch_npu-2.13.0-cp311-cp311-manylinux_2_28_x86_64.whl"
SHA256 = "0deb809cf447d3fce636ccfdc9c9f874950f1fe76f18f4aaab31e2d345f7dac0"

# Enough of the runtime to report one device. Every other function fails.
ONE_DEVICE = {
    "aclGetRecentErrMsg": 'const char *{}(void) {{ return "CANN is a stand-in here"; }}',
    "aclrtGetDevice": "int {}(int *device) {{ *device = 0; return 0; }}",
    "aclrtGetDeviceCount": "int {}(unsigned *count) {{ *count = 1; return 0; }}",
    "aclrtGetSocName": 'const char *{}(void) {{ return "Ascend910B3"; }}',
    "aclrtSetDevice": "int {}(int device) {{ return 0; }}",
}
FAILS = "int {}(void) {{ return 100000; }}"
EMPTY_LIBRARIES = ("hccl", "acl_op_compiler", "ge_runner", "graph", "acl_tdt_channel")


def run(*command, **kwargs):
    return subprocess.run(command, check=True, text=True, timeout=600, **kwargs).stdout


def download(folder):
    wheel = folder / WHEEL
    if not wheel.exists():
        pip = (sys.executable, "-m", "pip", "download", "--quiet", "--no-deps")
        run(*pip, "--only-binary=:all:", "--dest", folder, REQUIREMENT)
    if not wheel.exists():
        sys.exit(f"These tests need {WHEEL}: use CPython 3.11 on x86-64 Linux.")
    digest = hashlib.sha256(wheel.read_bytes()).hexdigest()
    if digest != SHA256:
        sys.exit(f"{wheel} has the SHA-256 {digest}, not {SHA256}. Delete it to download it again.")
    return wheel


def build_libraries(package, folder):
    binaries = [*package.glob("_C.*.so"), *package.glob("lib/*.so")]
    undefined = run("nm", "-Du", *binaries, stdout=subprocess.PIPE)
    names = {*re.findall(r"\bU ((?:acl|Msprof|rt|Hccl)\w+)", undefined), *ONE_DEVICE}
    runtime = "\n".join(ONE_DEVICE.get(name, FAILS).format(name) for name in sorted(names))
    folder.mkdir()
    for name, source in {"ascendcl": runtime, **dict.fromkeys(EMPTY_LIBRARIES, "")}.items():
        run("gcc", "-shared", "-fPIC", "-xc", "-", "-o", folder / f"lib{name}.so", input=source)


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    wheel = download(folder)
    for name in ("site", "lib"):
        shutil.rmtree(folder / name, ignore_errors=True)
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder / "site")
    build_libraries(folder / "site" / "torch_npu", folder / "lib")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
