"""xDiT: ``torchrun -m fxvae.frameworks.xdit ...``, with the arguments of ``xfuser.runner``."""

from __future__ import annotations

import inspect
import runpy
from collections.abc import Sequence
from typing import Any

from xfuser.core.distributed import get_model_replica_group, get_runtime_state
from xfuser.model_executor.models.runner_models.base_model import MODEL_REGISTRY, register_model
from xfuser.model_executor.pipelines.base_pipeline import xFuserPipelineBaseWrapper

from fxvae.api.parallelize import parallelize
from fxvae.errors import OptionError
from fxvae.frameworks.environment import options_from_environment
from fxvae.support.once import warn_once


class _SplitDecode:
    """Goes ahead of one of xDiT's model classes."""

    pipe: Any
    capabilities: Any
    _decoding_vaes: Any

    def __init__(self, config: Any) -> None:
        if config.vae_parallel_size:
            raise OptionError(
                "fxvae decodes on the ranks that denoise. Leave out --vae_parallel_size."
            )
        self._wants_parallel_vae, config.use_parallel_vae = config.use_parallel_vae, False
        super().__init__(config)  # type: ignore[call-arg]

    def _enable_options(self) -> None:
        """xDiT calls this between loading the model and its first run."""
        if _decodes_on_one_rank(self.pipe):
            self._warn(f"{type(self.pipe).__name__} decodes on its last rank alone")
        elif not (vaes := self._decoding_vaes()):
            self._warn("its pipeline has no vae")
        else:
            self._split(vaes)
        super()._enable_options()  # type: ignore[misc]
        if self._wants_parallel_vae and (stage := getattr(self, "decode_pipe", None)):
            # LTX-2.5 decodes with a model of its own, whose tiles xDiT goes on sharing out.
            stage.diffusion_decoder.enable_tiling()
            stage.diffusion_decoder._parallel_decode = True

    def _split(self, vaes: Sequence[Any]) -> None:
        # Only where xDiT would share the encode is it known that all ranks call it.
        shares_encode = self._wants_parallel_vae and self.capabilities.use_parallel_vae_encoder
        methods = ("decode", "encode") if shares_encode else "decode"
        options = {"methods": methods, "group": get_model_replica_group().device_group}
        for vae in vaes:
            parallelize(vae, **options | options_from_environment())
        if isinstance(self.pipe, xFuserPipelineBaseWrapper):
            # Now that the VAE is built, all this does is let every rank decode, not just the last.
            get_runtime_state().runtime_config.use_parallel_vae = True

    def _warn(self, reason: str) -> None:
        name = type(self).__name__
        warn_once(f"xDiT {name}", f"fxvae splits nothing in {name}, as {reason}.")


def _decodes_on_one_rank(pipe: Any) -> bool:
    """Whether a pipeline of xDiT's own has no way to send its last rank's latents to the others."""
    if not isinstance(pipe, xFuserPipelineBaseWrapper) or pipe.use_naive_forward():
        return False
    names = inspect.unwrap(type(pipe).__call__).__code__.co_names
    return "is_dp_last_group" in names and "gather_broadcast_latents" not in names


def register() -> None:
    """Register each of xDiT's models again, under the same name, with its decode split."""
    for name, model in list(MODEL_REGISTRY.items()):
        if not issubclass(model, _SplitDecode):
            register_model(name)(type(model)(model.__name__, (_SplitDecode, model), {}))


if __name__ == "__main__":
    register()
    runpy.run_module("xfuser.runner", run_name="__main__")
