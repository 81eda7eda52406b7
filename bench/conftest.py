import os
import subprocess
import tomllib
from pathlib import Path

import pytest

from fxvae.runtime import devices

_LINES = pytest.StashKey[list]()
os.environ["FXVAE_TUNING_DIR"] = os.devnull  # Benchmarks run untuned, unless one names a folder.


def pytest_addoption(parser):
    parser.addoption("--device", default="auto", choices=["auto", "cpu", "cuda", "npu"])
    parser.addoption("--rounds", default=3, type=int, help="timed runs of each contender")
    parser.addoption("--baseline", default="8b4b389", help="the commit to compare with")
    parser.addoption("--exports", default="build/peers", help="keeps other runtimes' models")
    parser.addoption(
        "--compiler", default="eager", help="for the benchmarks that do not compare compilers"
    )


@pytest.fixture(scope="session")
def compiler(request):
    return request.config.getoption("--compiler")


@pytest.fixture(scope="session")
def device_type(request):
    return devices.choose(request.config.getoption("--device"), 2)


@pytest.fixture(scope="session")
def baseline(request, tmp_path_factory):
    """A folder with the package as it was at an earlier commit."""
    folder, commit = tmp_path_factory.mktemp("baseline"), request.config.getoption("--baseline")
    export = ["git", "archive", "--end-of-options", commit, "fxvae"]
    archive = subprocess.check_output(export, cwd=Path(__file__).parents[1], timeout=60)
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True, timeout=60)
    # Each commit has its own entry point for the backend.
    project = ["git", "show", "--end-of-options", f"{commit}:pyproject.toml"]
    text = subprocess.check_output(project, cwd=Path(__file__).parents[1], text=True, timeout=60)
    backend = tomllib.loads(text)["project"]["entry-points"]["torch_dynamo_backends"]["vae_pp"]
    (metadata := folder / "fxvae-0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: fxvae\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text(f"[torch_dynamo_backends]\nvae_pp = {backend}\n")
    return folder


@pytest.fixture(scope="session")
def exports(request):
    return Path(request.config.getoption("--exports")).resolve()


@pytest.fixture
def rounds(request):
    return request.config.getoption("--rounds")


@pytest.fixture
def report(request):
    """Adds a line to the summary that ends the run."""
    return request.config.stash.setdefault(_LINES, []).append


def pytest_terminal_summary(terminalreporter, config):
    if lines := config.stash.get(_LINES, None):
        terminalreporter.section("ratios")
        for line in lines:
            terminalreporter.write_line(line)
