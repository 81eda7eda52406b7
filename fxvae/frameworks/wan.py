"""Wan's own script: ``torchrun -m fxvae.frameworks.wan generate.py ...``."""

from __future__ import annotations

import runpy
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fxvae.api.parallelize import parallelize
from fxvae.frameworks.environment import options_from_environment

_PIPELINES = ("WanT2V", "WanI2V", "WanFLF2V", "WanVace")


class _SplitVae:
    """Goes ahead of one of Wan's pipeline classes."""

    vae: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.rank = 0  # A pipeline reads this only to leave the decode to rank 0.
        # Rank 0's latents are the ones that Wan would decode.
        options: dict[str, Any] = {"inputs": "broadcast", **options_from_environment()}
        parallelize(self.vae, **options)


def main(arguments: Sequence[str]) -> None:
    """Run a script of Wan's repository, with the VAE of each pipeline split across all ranks."""
    if not arguments or not (script := Path(arguments[0])).is_file():
        sys.exit("Name Wan's script: torchrun -m fxvae.frameworks.wan generate.py --task ...")
    sys.path.insert(0, str(script.resolve().parent))
    sys.argv[:] = arguments
    import wan

    for name in _PIPELINES:
        if pipeline := getattr(wan, name, None):
            setattr(wan, name, type(name, (_SplitVae, pipeline), {}))
    runpy.run_path(str(script), run_name="__main__")


if __name__ == "__main__":
    main(sys.argv[1:])
