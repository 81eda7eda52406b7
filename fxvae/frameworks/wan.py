"""Wan's own script: ``torchrun -m fxvae.frameworks.wan generate.py ...``."""

from __future__ import annotations

import runpy
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fxvae.api.parallelize import parallelize
from fxvae.errors import FxvaeWarning
from fxvae.frameworks.environment import options_from_environment


class _SplitVae:
    """Goes ahead of one of Wan's pipeline classes."""

    vae: Any
    is_used = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.rank = 0  # A pipeline reads this only to leave the decode to rank 0.
        # Rank 0's latents are the ones that Wan would decode.
        options: dict[str, Any] = {"inputs": "broadcast", **options_from_environment()}
        parallelize(self.vae, **options)
        _SplitVae.is_used = True


def main(arguments: Sequence[str]) -> None:
    """Run a script of Wan's repository, with the VAE of each pipeline split across all ranks."""
    if not arguments or not (script := Path(arguments[0])).is_file():
        sys.exit("Name Wan's script: torchrun -m fxvae.frameworks.wan generate.py --task ...")
    sys.path.insert(0, str(script.resolve().parent))
    sys.argv[:] = arguments
    import wan

    for name, pipeline in list(vars(wan).items()):
        if _makes_a_vae(pipeline):
            setattr(wan, name, type(name, (_SplitVae, pipeline), {}))
    _SplitVae.is_used = False
    runpy.run_path(str(script), run_name="__main__")
    if not _SplitVae.is_used:
        warnings.warn(
            f"fxvae split nothing, as {script.name} made none of the pipelines that the package "
            "wan exports, such as wan.WanT2V. Call fxvae.parallelize on its VAE.",
            FxvaeWarning,
            stacklevel=1,
        )


def _makes_a_vae(kind: Any) -> bool:
    """Whether something is a pipeline. ``WanVaceMP`` only starts processes that have one."""
    code = getattr(kind.__init__, "__code__", None)
    return isinstance(kind, type) and code is not None and "vae" in code.co_names


if __name__ == "__main__":
    main(sys.argv[1:])
