"""``fxvae.parallelize``: split the VAE of a pipeline, in place."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, Self
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from fxvae.errors import InputError
from fxvae.explanation import Explanation
from fxvae.integrations.holders import COMPONENTS, models_of
from fxvae.integrations.methods import SplitMethod
from fxvae.integrations.offloading import weights_in_place
from fxvae.integrations.scalars import use_python_scalars
from fxvae.integrations.sharing import replace
from fxvae.integrations.torchrun import ensure_group
from fxvae.integrations.upcasting import in_float32, may_upcast
from fxvae.runtime import plan_cache
from fxvae.runtime.modes import parse_with_mode
from fxvae.runtime.observation import Observation
from fxvae.runtime.rng import keeping_random_state
from fxvae.runtime.sync import heartbeat
from fxvae.runtime.sync.groups import find_group
from fxvae.support._torch import explaining_missing_names
from fxvae.support._torch.dispatch import tree_leaves, tree_map
from fxvae.support._torch.dynamo import uncompiled
from fxvae.support.messages import spelling_hint
from fxvae.support.once import warn_once

_USUAL_METHODS = ("decode", "encode")

#: The handle of each parallelized VAE, by the VAE's id. The VAE's methods keep it alive.
_handles: WeakValueDictionary[int, Handle] = WeakValueDictionary()


@explaining_missing_names()
def parallelize(
    vae_or_pipeline: Any, /, *, methods: str | Iterable[str] | None = None, **options: Any
) -> Handle:
    """Split a VAE's methods across the ranks, in place. All ranks must make the same calls.

    Under torchrun this starts the process group if there is none. A second call for the same VAE
    replaces the first.

    Args:
        vae_or_pipeline: A module, any other object that has the methods, or a pipeline that has
            either as its ``vae``.
        methods: The methods to split. By default ``decode`` and ``encode``, of those that exist.
            A generator is split for each item.
        options: Those of the backend, and ``mode``. In a pipeline ``output`` does not apply to
            encoding, as the denoiser of every rank needs the whole of the latents.

    Returns:
        A handle that warms the VAE up, reports on its last call, and undoes the change.

    Example:
        >>> fxvae.parallelize(pipe)
        >>> fxvae.parallelize(decoder, methods=("forward", "tiled_decode"), mode="max-autotune")
    """
    parsed, _ = parse_with_mode(options)
    vae, names = _find_vae(vae_or_pipeline, None if methods is None else _names(methods))
    ensure_group(_first_weight(models_of(vae)).device)
    parsed.check_grid(find_group(parsed.group).size)
    heartbeat.start()
    if earlier := _handles.get(id(vae)):
        earlier.remove()
    is_pipeline = vae is not vae_or_pipeline and not isinstance(vae_or_pipeline, nn.Module)
    handle = Handle(vae, options, is_pipeline, methods=names, pipeline_type=type(vae_or_pipeline))
    _handles[id(vae)] = handle
    return handle


class Handle:
    """Controls a parallelized VAE. As a context manager, it calls :meth:`remove` on exit."""

    def __init__(
        self,
        vae: Any,
        options: Mapping[str, Any],
        in_pipeline: bool,
        *,
        methods: Sequence[str] = _USUAL_METHODS,
        pipeline_type: type = object,
    ) -> None:
        self._vae = vae
        self._in_pipeline = in_pipeline
        self._pipeline_type = pipeline_type
        self._last = Observation()
        self._methods: dict[str, SplitMethod] = {}
        with ExitStack() as changes:
            changes.callback(use_python_scalars(vae))
            for name in (name for name in methods if hasattr(vae, name)):
                feeds_denoiser = self._in_pipeline and "encode" in name
                own = {**options, "output": "all"} if feeds_denoiser else options
                fills_blanks = self._in_pipeline and own.get("output") == "first"
                self._methods[name] = method = SplitMethod(vae, name, own, self._note, fills_blanks)
                replace(changes, vae, name, method)
                changes.callback(method.remove)
            self._changes = changes.pop_all()

    @property
    def was_split(self) -> bool:
        """Whether several ranks shared the last call, as :attr:`Observation.was_split` has it."""
        return self._last.was_split

    @property
    def explanation(self) -> Explanation | None:
        """How the last call was split. None before the first."""
        return self._last.explanation

    def warm_up(self, shapes: Iterable[Any], method: str | None = None, **kwargs: Any) -> None:
        """Compile before the first request, by calling a method. All ranks must call this.

        Args:
            shapes: One entry for each call: the shape of the first argument, or an example of it,
                which is a tensor or a list of tensors.
            method: By default ``decode``, or else the first method that is split.
            kwargs: These go to the method. Calls with other arguments compile again.

        Example:
            >>> fxvae.parallelize(pipe).warm_up([(1, 4, 64, 64), (1, 4, 128, 128)])
        """
        if method is None:
            method = "decode" if "decode" in self._methods else next(iter(self._methods), "decode")
        if method not in self._methods:
            split = " and ".join(self._methods) or "nothing, since it was removed"
            raise InputError(f"Cannot warm up {method!r}: this handle splits {split}.")
        call, examples = self._methods[method], list(map(_checked, shapes))
        as_in_pipelines = self._in_pipeline and method == "decode"
        if as_in_pipelines and "return_dict" in inspect.signature(call).parameters:
            kwargs.setdefault("return_dict", False)
        models = models_of(self._vae)
        with weights_in_place(models):
            like = _first_weight(models).new_empty(0)
        upcasts = like.dtype == torch.float16 and may_upcast(self._vae, self._pipeline_type)
        _warn_past_limit(len(examples) * (2 if upcasts else 1))
        with torch.no_grad(), keeping_random_state(like.device):
            for example in examples:
                first = like.new_zeros(example) if _is_shape(example) else example
                dtypes = {x.dtype for x in tree_leaves(first)}
                if not upcasts or torch.float32 not in dtypes:
                    _call_to_the_end(call, first, kwargs)
                if upcasts:
                    with in_float32(models):
                        _call_to_the_end(call, tree_map(_upcast, first), kwargs)

    def remove(self) -> None:
        """Restore the VAE's own methods. A process group that was started stays up."""
        self._changes.close()
        self._methods.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def _note(self, observation: Observation) -> None:
        self._last = observation


def _names(methods: Any) -> list[str]:
    is_several = isinstance(methods, Iterable) and not isinstance(methods, str)
    names = list(methods) if is_several else [methods]
    if not names or not all(isinstance(name, str) for name in names):
        raise InputError(f'methods={methods!r} is not valid. Pass names, such as ("decode",).')
    if "__call__" in names:
        raise InputError(
            "Cannot split __call__, as Python looks it up on the class. Name a method that it "
            'calls: for a module, "forward".'
        )
    return list(dict.fromkeys(names))


def _find_vae(target: Any, named: Sequence[str] | None) -> tuple[Any, list[str]]:
    """Return the object whose methods are to be split, and their names."""
    components = [getattr(target, name, None) for name in COMPONENTS]
    # A pipeline may have a decode of its own, which does more than call the VAE.
    candidates = [target, *components] if isinstance(target, nn.Module) else [*components, target]
    found = [
        (each, [name for name in named or _USUAL_METHODS if callable(getattr(each, name, None))])
        for each in map(uncompiled, candidates)
        if hasattr(each, "__dict__") and not isinstance(each, type)
    ]
    for vae, names in found:
        if names and named in (None, names):
            return vae, names
    if named and found:
        vae, names = max(found, key=lambda each: len(each[1]))
        missing = next(name for name in named if name not in names)
        raise InputError(
            f"{type(vae).__name__} has no method {missing!r}.{spelling_hint(missing, dir(vae))}"
        )
    raise InputError(
        "Expected an object with decode or encode whose attributes can be set, or a pipeline that "
        f"has one as its vae, not {type(target).__name__}. Name other methods with methods=(...). "
        'For a plain function, use torch.compile(function, backend="vae_pp").'
    )


def _first_weight(models: Sequence[nn.Module]) -> Tensor:
    weights = (weight for model in models for weight in model.parameters())
    return next((weight for weight in weights if weight.is_floating_point()), torch.empty(0))


def _is_shape(example: Any) -> bool:
    return isinstance(example, Sequence) and all(type(n) is int and n > 0 for n in example)


def _checked(example: Any) -> Any:
    if not (_is_shape(example) or all(isinstance(x, Tensor) for x in tree_leaves(example))):
        raise InputError(
            f"warm_up takes a list of shapes, such as [(1, 4, 64, 64)], but one is {example!r}."
        )
    return example


def _warn_past_limit(calls: int) -> None:
    if calls > plan_cache.limit():
        warn_once(
            "warm-up",
            f"This warm-up makes {calls} kinds of call, but a process keeps the plans of "
            f"{plan_cache.limit()}, so the first will compile again. Raise FXVAE_MAX_PLANS.",
        )


def _upcast(x: Tensor) -> Tensor:
    return x.float() if x.is_floating_point() else x


def _call_to_the_end(method: Callable[..., Any], first: Any, kwargs: Mapping[str, Any]) -> None:
    result = method(first, **kwargs)
    if inspect.isgenerator(result):
        for _ in result:
            pass
