"""The entry points of MindIE, vLLM-Omni and DistVAE, so that their users change little.

No global function is patched.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from fxvae.api.debugging import report_plans_on_request
from fxvae.errors import FxvaeWarning, GroupError, InputError, OptionError
from fxvae.frameworks.omni_loading import splitting_decode
from fxvae.frontend.methods import MethodWrapper, SplitMethod
from fxvae.frontend.scalars import use_python_scalars
from fxvae.options import OPTIONS, Options
from fxvae.runtime.sync.groups import find_group

__all__ = [
    "PatchParallel",
    "VAE_patch_parallel",
    "VllmOmniExtension",
    "get_vae_patch_parallel",
    "maybe_wrap_vae_decode_with_patch_parallelism",
    "parallelize_decoder",
    "parallelize_encoder",
    "set_vae_patch_parallel",
]


class _Switched(MethodWrapper):
    """Wraps a method. A call is split if ``options()`` returns options, and plain if None."""

    def __init__(
        self, owner: Any, name: str, options: Callable[[], Mapping[str, Any] | None]
    ) -> None:
        super().__init__(owner, name)
        self._options = options
        self._split: SplitMethod | None = None
        report_plans_on_request()
        use_python_scalars(owner)
        setattr(owner, name, self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Inside another split method, this one is part of that graph.
        if torch.compiler.is_dynamo_compiling() or (options := self._options()) is None:
            return self.call_unsplit(*args, **kwargs)
        self._split = self._split or SplitMethod(self.owner, self._name, Options.parse(options))
        return self._split(*args, **kwargs)


# MindIE


@dataclass(frozen=True)
class PatchParallel:
    """What :func:`set_vae_patch_parallel` has set up for this rank."""

    h_split: int
    w_split: int
    fa_layout: str
    #: The global ranks that share this rank's calls, and their group. None for a rank alone.
    ranks: tuple[int, ...]
    group: dist.ProcessGroup | None


#: The methods that run a part of a VAE once for each frame, with its caches.
_LOOPS = {"decoder": "decode", "encoder": "encode"}

_latest: PatchParallel | None = None
_groups: dict[tuple[Any, tuple[int, ...]], Any] = {}
_is_inside: ContextVar[bool] = ContextVar("inside VAE_patch_parallel", default=False)


def set_vae_patch_parallel(
    vae: Any,
    h_split: int = 1,
    w_split: int = 1,
    fa_layout: str = "BNSD",
    decoder_decode: str = "decoder.forward",
    all_pp_group_ranks: Sequence[Sequence[int]] | None = None,
    **kwargs: Any,
) -> Callable[..., Any]:
    """Set up a method of a VAE, so that calls inside :func:`VAE_patch_parallel` are split.

    All ranks must call this, because it creates the process groups. For a method of ``decoder`` or
    ``encoder``, the owner's ``decode`` or ``encode`` is split along with it. On a rank that is in
    no group, calls run as before.

    Args:
        vae: The model.
        h_split: The rows of the grid of ranks.
        w_split: Its columns.
        fa_layout: ``"BNSD"`` or ``"BSND"``. It has no effect, as the graph shows the layout.
        decoder_decode: The dotted path from ``vae`` to the method.
        all_pp_group_ranks: The global ranks of each group. By default, consecutive ranks.
        kwargs: Options of the backend. Any other keyword is ignored with a warning.

    Returns:
        The original method.

    Example:
        >>> set_vae_patch_parallel(vae, h_split=2, w_split=2)
        >>> with VAE_patch_parallel():
        ...     video = vae.decode(z)
    """
    global _latest
    if fa_layout not in ("BNSD", "BSND"):
        raise OptionError(f"fa_layout={fa_layout!r} is not valid. Choose from: BNSD, BSND.")
    for name in sorted(kwargs.keys() - OPTIONS.keys()):
        warnings.warn(f"set_vae_patch_parallel ignores {name}.", FxvaeWarning, stacklevel=2)
    options = {name: kwargs[name] for name in kwargs.keys() & OPTIONS.keys()}
    options["grid"] = h_split, w_split
    Options.parse(options)
    *path, name = decoder_decode.split(".")
    owner = _follow(vae, path, name)
    ranks, options["group"] = _own_group(all_pp_group_ranks, h_split * w_split)
    _latest = PatchParallel(h_split, w_split, fa_layout, ranks, options["group"])

    def inside() -> Mapping[str, Any] | None:
        return options if _is_inside.get() and ranks else None

    # With the loop over frames in the graph too, the caches stay split from one to the next.
    with suppress(IndexError, KeyError, InputError):
        _Switched(_follow(vae, path[:-1], _LOOPS[path[-1]]), _LOOPS[path[-1]], inside)
    return _Switched(owner, name, inside).unsplit


def get_vae_patch_parallel() -> PatchParallel | None:
    """Return what :func:`set_vae_patch_parallel` last set up, or None before its first call."""
    return _latest


@contextmanager
def VAE_patch_parallel() -> Iterator[None]:
    """Inside this block, split the methods that :func:`set_vae_patch_parallel` has set up."""
    token = _is_inside.set(True)
    try:
        yield
    finally:
        _is_inside.reset(token)


def _follow(root: Any, path: Sequence[str], method: str) -> Any:
    owner = functools.reduce(lambda found, name: getattr(found, name, None), path, root)
    if not isinstance(owner, torch.nn.Module) or not callable(getattr(owner, method, None)):
        raise InputError(f"{type(root).__name__} has no method {'.'.join((*path, method))}.")
    return owner


def _own_group(lists: Sequence[Sequence[int]] | None, size: int) -> tuple[tuple[int, ...], Any]:
    """Return the list that holds this rank, and its group. By default, ranks are consecutive."""
    world = find_group(None)
    if lists is None:
        lists = [range(start, start + size) for start in range(0, world.size, size)]
    listed = [rank for ranks in lists for rank in ranks]
    is_valid = len(set(listed)) == len(listed) and set(listed) <= set(range(world.size))
    if not is_valid or any(len(ranks) != size for ranks in lists):
        raise GroupError(
            f"Each group needs h_split * w_split = {size} ranks of its own, of the {world.size} in "
            f"the world, but the groups are {list(map(list, lists))}."
        )
    own: tuple[tuple[int, ...], Any] = (), None
    for ranks in map(tuple, lists):
        if world.process_group and (world.process_group, ranks) not in _groups:
            _groups[world.process_group, ranks] = dist.new_group(list(ranks))
        if world.rank in ranks:
            own = ranks, _groups.get((world.process_group, ranks))
    return own


# vLLM-Omni


class VllmOmniExtension:
    """Splits the VAE across vLLM-Omni's diffusion workers, as they load the model.

    ::

        Omni(model=..., worker_extension_cls="fxvae.compat.VllmOmniExtension")

    vLLM-Omni mixes this class into its worker's, ahead of it.
    """

    #: Options for :func:`fxvae.parallelize`. A subclass may set its own.
    fxvae_options: ClassVar[Mapping[str, Any]] = {}

    od_config: Any
    model_runner: Any

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        with splitting_decode(self.model_runner, self.od_config, self.fxvae_options):
            super().load_model(*args, **kwargs)  # type: ignore[misc]


def maybe_wrap_vae_decode_with_patch_parallelism(
    pipeline: Any, *, vae_patch_parallel_size: int, group_getter: Callable[[], Any]
) -> None:
    """Split ``pipeline.vae.decode`` across the first ranks of a group. All ranks get the result.

    Args:
        pipeline: An object with a ``vae``. Without one, nothing changes.
        vae_patch_parallel_size: How many ranks compute. With 1 or fewer, nothing changes.
        group_getter: Returns the process group. It is called at the first decode.

    Example:
        >>> maybe_wrap_vae_decode_with_patch_parallelism(
        ...     pipe, vae_patch_parallel_size=4, group_getter=lambda: dist.group.WORLD
        ... )
    """
    vae = getattr(pipeline, "vae", None)
    if vae_patch_parallel_size <= 1 or not hasattr(vae, "decode"):
        return
    if not isinstance(vae.decode, _Switched):  # type: ignore[union-attr]
        group = functools.cache(group_getter)
        _Switched(vae, "decode", lambda: {"group": group(), "max_ranks": vae_patch_parallel_size})


# DistVAE


def parallelize_decoder(
    vae: Any, group: Any = None, *, vae_group: Any = None, **options: Any
) -> str:
    """Split ``vae.decode`` across a process group, in place. A call of ``vae.decoder`` is not.

    Args:
        vae: The model.
        group: The process group. By default, all ranks.
        vae_group: Another name for ``group``.
        options: Those of the backend.

    Returns:
        ``"vae_pp"``, where DistVAE returns the name of the adapter that it chose.

    Example:
        >>> parallelize_decoder(pipe.vae, vae_group=group)
    """
    return _always(vae, "decode", {**options, "group": group or vae_group})


def parallelize_encoder(
    vae: Any, group: Any = None, *, vae_group: Any = None, **options: Any
) -> str:
    """Split ``vae.encode``. The arguments and the result are as in :func:`parallelize_decoder`.

    Example:
        >>> parallelize_encoder(pipe.vae, vae_group=group)
    """
    return _always(vae, "encode", {**options, "group": group or vae_group})


def _always(vae: Any, name: str, options: Mapping[str, Any]) -> str:
    Options.parse(options)
    _Switched(_follow(vae, (), name), name, lambda: options)
    return "vae_pp"
