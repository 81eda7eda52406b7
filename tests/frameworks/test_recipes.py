"""What the recipes do without their frameworks. `make test-upstream` runs them inside those."""

import subprocess
import sys

import pytest

import fxvae
from fxvae.frameworks import wan
from fxvae.frameworks.environment import options_from_environment
from fxvae.frontend.methods import SplitMethod


def test_the_sglang_plugin_does_nothing_until_it_is_asked_for(monkeypatch):
    monkeypatch.delenv("FXVAE_SGLANG", raising=False)
    code = (
        "import sys, importlib.metadata as m;"
        "m.entry_points(group='sglang.multimodal_gen.plugins')['fxvae'].load()();"
        "assert not {'torch', 'sglang'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)


def test_options_come_from_the_environment(monkeypatch):
    monkeypatch.setenv("FXVAE_OPTIONS", '{"grid": [2, 1]}')
    assert options_from_environment() == {"grid": [2, 1]}
    for text in ("memory_limit=8GiB", "[1]"):
        monkeypatch.setenv("FXVAE_OPTIONS", text)
        with pytest.raises(fxvae.OptionError, match="not a JSON object"):
            options_from_environment()


@pytest.mark.parametrize("arguments", [[], ["--task", "t2v-14B"]])
def test_the_wan_launcher_asks_for_the_script(arguments):
    with pytest.raises(SystemExit, match="Name Wan's script"):
        wan.main(arguments)


WAN = """
from tests.models.decoder import Decoder

class WanTI2V:
    def __init__(self, rank):
        self.rank, self.vae = rank, Decoder()

class WanVaceMP:
    def __init__(self):
        self.processes = []
"""


@pytest.fixture
def launch_wan(tmp_path, monkeypatch):
    (tmp_path / "wan.py").write_text(WAN)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(sys, "argv", [])

    def launch(code):
        (script := tmp_path / "generate.py").write_text(f"import wan\n{code}")
        wan.main([str(script)])
        return sys.modules["wan"]

    yield launch
    del sys.modules["wan"]


@pytest.mark.filterwarnings("error::fxvae.FxvaeWarning")
def test_the_wan_launcher_splits_any_pipeline_that_wan_exports(launch_wan):
    made = launch_wan("wan.made = wan.WanTI2V(rank=1)").made
    assert (made.rank, type(made.vae.decode)) == (0, SplitMethod)


def test_the_wan_launcher_says_if_it_has_split_nothing(launch_wan):
    with pytest.warns(fxvae.FxvaeWarning, match="split nothing"):
        launch_wan("wan.WanVaceMP()")
