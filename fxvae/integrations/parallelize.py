"""``fxvae.parallelize``: split the VAE of a pipeline, in place."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, Self
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from fxvae._torch.dynamo import uncompiled
from fxvae.errors import InputError
from fxvae.integrations.methods import SplitMethod
from fxvae.integrations.offloading import weights_in_place
from fxvae.integrations.scalars import use_python_scalars
from fxvae.integrations.torchrun import ensure_group
from fxvae.options import Options
from fxvae.report import Explanation
from fxvae.runtime import pulse
from fxvae.runtime.groups import find_team
from fxvae.runtime.observation import Observation
from fxvae.runtime.randomness import Generators

#: The names under which pipelines keep the autoencoder of their pictures.
_COMPONENTS = ("vae", "vqvae", "movq", "vqgan")
_METHODS = ("decode", "encode")

#: The handle of each parallelized VAE, by the VAE's id. The VAE's methods keep it alive.
_handles: WeakValueDictionary[int, Handle] = WeakValueDictionary()


def parallelize(vae_or_pipeline: Any, /, **options: Any) -> Handle:
    """Split ``decode`` and ``encode`` across the ranks. All ranks must make the same calls.

    Under torchrun this starts the process group if there is none. A second call for the same VAE
    replaces the first. In a pipeline ``output`` applies to ``decode`` alone, as the denoiser of
    every rank needs the whole of what ``encode`` gives.
    """
    parsed = Options.parse(options)
    vae = _find_vae(vae_or_pipeline)
    ensure_group(_first_weight(vae).device)
    parsed.check_grid(find_team(parsed.group).size)
    pulse.start()
    if earlier := _handles.get(id(vae)):
        earlier.remove()
    _handles[id(vae)] = handle = Handle(vae, options, not isinstance(vae_or_pipeline, nn.Module))
    return handle


class Handle:
    """What :func:`parallelize` returns. As a context manager, it ends with :meth:`remove`."""

    def __init__(self, vae: nn.Module, options: Mapping[str, Any], in_pipeline: bool) -> None:
        self._vae = vae
        self._in_pipeline = in_pipeline
        self._last = Observation()
        self._methods: dict[str, SplitMethod] = {}
        with ExitStack() as changes:
            changes.callback(use_python_scalars(vae))
            for name in filter(lambda name: hasattr(vae, name), _METHODS):
                own = {**options, "output": "all"} if in_pipeline and name == "encode" else options
                fills_blanks = in_pipeline and own.get("output") == "first"
                changes.callback(self._put_back, name, vars(vae).get(name))
                self._methods[name] = SplitMethod(vae, name, own, self._note, fills_blanks)
                setattr(vae, name, self._methods[name])
            self._changes = changes.pop_all()

    @property
    def was_split(self) -> bool:
        """Whether several ranks shared the last ``decode`` or ``encode``."""
        return self._last.was_split

    @property
    def explanation(self) -> Explanation | None:
        """How the last call was split. None before the first."""
        return self._last.explanation

    def warm_up(
        self, shapes: Iterable[Sequence[int] | Tensor], method: str = "decode", **kwargs: Any
    ) -> None:
        """Compile now, by one call for each shape or example tensor. All ranks must do so.

        ``kwargs`` go to the method. Calls with other arguments compile again.
        """
        if method not in self._methods:
            split = " and ".join(self._methods) or "nothing, since it was removed"
            raise InputError(f"Cannot warm up {method!r}: this handle splits {split}.")
        call, examples = self._methods[method], list(map(_checked, shapes))
        as_in_pipelines = self._in_pipeline and method == "decode"
        if as_in_pipelines and "return_dict" in inspect.signature(call).parameters:
            kwargs.setdefault("return_dict", False)
        with weights_in_place(self._vae):
            like = _first_weight(self._vae).new_empty(0)
        generators = Generators(like.device)
        with torch.no_grad(), generators.replaying(generators.state()):
            for example in examples:
                call(example if isinstance(example, Tensor) else like.new_zeros(example), **kwargs)

    def remove(self) -> None:
        """Leave the VAE as it was. A process group that was started stays up."""
        self._changes.close()
        self._methods.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def _note(self, observation: Observation) -> None:
        self._last = observation

    def _put_back(self, name: str, own: Any) -> None:
        """``own`` is what the instance had under ``name``, as opposed to its class."""
        vars(self._vae).pop(name, None)
        if own is not None:
            setattr(self._vae, name, own)


def _find_vae(target: Any) -> nn.Module:
    for found in (target, *(getattr(target, name, None) for name in _COMPONENTS)):
        if isinstance(found, nn.Module) and any(hasattr(found, name) for name in _METHODS):
            return uncompiled(found)
    raise InputError(
        "Expected a module with decode or encode, or a pipeline that has one as its vae, "
        f"not {type(target).__name__}. For any other function, use "
        'torch.compile(function, backend="vae_pp").'
    )


def _first_weight(vae: nn.Module) -> Tensor:
    return next((x for x in vae.parameters() if x.is_floating_point()), torch.empty(0))


def _checked(example: Any) -> Any:
    is_shape = isinstance(example, Sequence) and all(type(n) is int and n > 0 for n in example)
    if not (is_shape or isinstance(example, Tensor)):
        raise InputError(
            f"warm_up takes a list of shapes, such as [(1, 4, 64, 64)], but one is {example!r}."
        )
    return example
