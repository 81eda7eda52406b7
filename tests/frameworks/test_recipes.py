"""What the recipes do without their frameworks. `make test-upstream` runs them inside those."""

import subprocess
import sys

import pytest

import fxvae
from fxvae.frameworks import wan
from fxvae.frameworks.environment import options_from_environment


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
