"""xDiT: ``torchrun -m fxvae.frameworks.xdit ...``, with the arguments of ``xfuser.runner``."""

from __future__ import annotations

import runpy
from typing import Any

from xfuser.core.distributed import get_model_replica_group, get_runtime_state
from xfuser.model_executor.models.runner_models.base_model import MODEL_REGISTRY, register_model
from xfuser.model_executor.pipelines.base_pipeline import xFuserPipelineBaseWrapper

from fxvae.api.parallelize import parallelize
from fxvae.errors import OptionError
from fxvae.frameworks.environment import options_from_environment


class _SplitDecode:
    """Goes ahead of one of xDiT's model classes."""

    pipe: Any
    _decoding_vaes: Any

    def __init__(self, config: Any) -> None:
        if config.vae_parallel_size:
            raise OptionError(
                "fxvae decodes on the ranks that denoise. Leave out --vae_parallel_size."
            )
        config.use_parallel_vae = False
        super().__init__(config)  # type: ignore[call-arg]

    def _enable_options(self) -> None:
        """xDiT calls this between loading the model and its first run."""
        options = {"methods": "decode", "group": get_model_replica_group().device_group}
        for vae in self._decoding_vaes():
            parallelize(vae, **options | options_from_environment())
        if isinstance(self.pipe, xFuserPipelineBaseWrapper):
            # Now that the VAE is built, all this does is let every rank decode, not just the last.
            get_runtime_state().runtime_config.use_parallel_vae = True
        super()._enable_options()  # type: ignore[misc]


def register() -> None:
    """Register each of xDiT's models again, under the same name, with its decode split."""
    for name, model in list(MODEL_REGISTRY.items()):
        if not issubclass(model, _SplitDecode):
            register_model(name)(type(model)(model.__name__, (_SplitDecode, model), {}))


if __name__ == "__main__":
    register()
    runpy.run_module("xfuser.runner", run_name="__main__")
