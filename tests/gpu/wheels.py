"""The packages that a machine with only torch lacks, as wheels that travel with the clone.

python -m tests.gpu.wheels [PYTHON_VERSION]
"""

import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / ".gpu-kit"
#: For the wheels and the clone's own files together.
LIMIT = 64 * 2**20

#: The arguments of each `pip download`. Accelerate's own needs would bring torch along.
_DOWNLOADS = (
    ["diffusers==0.43.0", "click", "cloudpickle", "psutil", "xxhash"],
    ["--no-deps", "accelerate"],
)
_PLATFORMS = "manylinux_2_28_x86_64", "manylinux_2_17_x86_64", "manylinux2014_x86_64"


def prepare(python="3.12"):
    """Download the wheels. An earlier set stays if that fails."""
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:"]
    pip += [f"--python-version={python}", *(f"--platform={name}" for name in _PLATFORMS)]
    with tempfile.TemporaryDirectory() as folder:
        for arguments in _DOWNLOADS:
            subprocess.run([*pip, "--dest", folder, *arguments], check=True, timeout=1800)
        size = check_size([*Path(folder).iterdir(), *_sources()])
        shutil.rmtree(FOLDER, ignore_errors=True)
        shutil.copytree(folder, FOLDER)
    print(f"{FOLDER.name}/ is ready for Python {python}: {size / 2**20:.1f} MiB with the clone.")


def check_size(files):
    size = sum(file.stat().st_size for file in files)
    if size >= LIMIT:
        largest = max(files, key=lambda file: file.stat().st_size)
        sys.exit(
            f"The kit has {size / 2**20:.1f} MiB, and must stay under {LIMIT // 2**20}. "
            f"Its largest file is {largest.name}."
        )
    return size


def unpack(site):
    """Unpack the wheels, if there are any, into a folder for ``sys.path``. This needs no pip."""
    for wheel in FOLDER.glob("*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(site)


def _sources():
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.check_output(command, cwd=ROOT, text=True, timeout=60).split("\0")
    return [ROOT / name for name in names if (ROOT / name).is_file()]


if __name__ == "__main__":
    prepare(*sys.argv[1:])
