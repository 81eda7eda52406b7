"""Unpack the pinned torch-npu wheel, and build the stand-ins that let it run without CANN.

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

#: All of these but the first are empty, and only depend on the first.
LIBRARIES = (
    *("ascendcl", "hccl", "hcomm", "runtime", "opapi", "nnopbase"),
    *("acl_op_compiler", "acl_tdt_channel", "ge_runner", "graph"),
)
#: How the functions of those are named. Kernels are looked up by name when they are first called.
FUNCTION = re.compile(rb"(?<=\0)(?:acl|Msprof|rt[A-Z]|Hccl)\w+(?=\0)")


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
    source = Path(__file__).with_name("runtime.c").read_text()
    binaries = [*package.glob("_C.*.so"), *package.glob("lib/*.so")]
    names = {name.decode() for path in binaries for name in FUNCTION.findall(path.read_bytes())}
    # The linker keeps one copy of a name and of the longer name that begins with it.
    names |= {name.removesuffix("GetWorkspaceSize") for name in names}
    for name in sorted(names - set(re.findall(r"\w+", source))):
        is_kernel = name.startswith("aclnn") and "GetWorkspaceSize" not in name
        source += f"{'KERNEL' if is_kernel else 'NOTHING'}({name})\n"
    folder.mkdir()
    gcc, (first, *others) = ["gcc", "-shared", "-fPIC", f"-L{folder}", "-xc", "-"], LIBRARIES
    run(*gcc, "-o", folder / f"lib{first}.so", input=source)
    for name in others:
        run(*gcc, "-Wl,--no-as-needed", f"-l{first}", "-o", folder / f"lib{name}.so", input="")


def replace_engine(core):
    for name in ("_torchair", "_npu_graph_executor"):
        (core / f"{name}.so").unlink()
    shutil.copy(Path(__file__).with_name("engine.py"), core / "_torchair.py")
    (core / "_npu_graph_executor.py").touch()


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    wheel = download(folder)
    for name in ("site", "lib"):
        shutil.rmtree(folder / name, ignore_errors=True)
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder / "site")
    build_libraries(package := folder / "site" / "torch_npu", folder / "lib")
    replace_engine(package / "dynamo" / "torchair" / "core")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
