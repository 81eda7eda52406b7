"""Hands a rank's graph to Inductor, for CPU and CUDA, with the settings that suit it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, fx

from fxvae.errors import OptionError
from fxvae.support._torch.inductor import inductor_compile, inductor_options, with_gcc_flag
from fxvae.support.messages import spelling_hint
from fxvae.targets.cache_folder import cache_folders, compiling_in
from fxvae.targets.target import Runner, blaming
from fxvae.targets.whole_graph import WholeGraphTarget
from fxvae.targets.whole_graph.inductor.workarounds import apply_workarounds

_SETTINGS: Mapping[str, Any] = {
    # Draw the numbers that one eager device would.
    "fallback_random": True,
    # Equal layers share a graph. It must not take in weights, even under TORCHINDUCTOR_FREEZING.
    "freezing": False,
    # Inductor's passes over collectives assume that all ranks run the same graph.
    "reorder_for_compute_comm_overlap": False,
    # The graph is in the order that frees memory early and waits late. These would allocate the
    # inputs of many convolutions at once, and put off copying their caches out.
    "reorder_for_peak_memory": False,
    "reorder_for_locality": False,
    # A buffer that is kept for reuse is not there for the results of convolutions.
    "allow_buffer_reuse": False,
}
_CPU_SETTINGS: Mapping[str, Any] = {
    # Store a residual sum, in place of keeping all of its terms.
    "realize_reads_threshold": 1,
}
_ACCELERATOR_SETTINGS: Mapping[str, Any] = {
    # Compute an activation in the kernel that joins it with its halo, so that it is written once.
    "force_pointwise_cat": True,
    "realize_opcount_threshold": 200,
}
#: Once it has unrolled a loop, GCC 12 can give two live arrays one place on the stack. A kernel
#: that transposes a shard into its halo then writes wrong values.
_GCC_FLAG = "-fstack-reuse=none"


class InductorTarget(WholeGraphTarget):
    """Inductor, with each body as one graph."""

    channels_last = fuses = prepares_weights = has_winograd_kernel = True

    def compile_body(self, module: fx.GraphModule, inputs: Sequence[Tensor]) -> Runner:
        with blaming(self.name):
            return compile_inductor(module, inputs, self.settings)


def are_on_cpu(inputs: Sequence[Tensor]) -> bool:
    return all(x.is_cpu for x in inputs)


def inductor_settings(given: Mapping[str, Any], on_cpu: bool = True) -> dict[str, Any]:
    """Our settings, overridden by the user's."""
    known = inductor_options()
    settings = {name.replace("-", "_"): value for name, value in given.items()}
    for name in settings:
        if name not in known:
            raise OptionError(f"Inductor has no option {name!r}.{spelling_hint(name, known)}")
    ours = {**_SETTINGS, **(_CPU_SETTINGS if on_cpu else _ACCELERATOR_SETTINGS)}
    return with_gcc_flag(ours | settings, _GCC_FLAG)


def compile_inductor(
    module: fx.GraphModule, inputs: Sequence[Tensor], settings: Mapping[str, Any]
) -> Runner:
    apply_workarounds(module)
    config = inductor_settings(settings, are_on_cpu(inputs))
    with compiling_in(cache_folders()[-1]):
        return inductor_compile(module, list(inputs), config)
