"""``fxvae.parallelize``: split the VAE of a pipeline, in place."""

from __future__ import annotations

import atexit
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import nn

from fxvae.api.debugging import report_plans_on_request
from fxvae.api.handle import Handle
from fxvae.errors import InputError, OptionError
from fxvae.frontend.models import COMPONENTS, first_weight, models_of, weights_of
from fxvae.options import Options
from fxvae.options.parsers import COUNT, SWITCH
from fxvae.runtime.devices import chosen_devices, ensure_group
from fxvae.runtime.sync import heartbeat
from fxvae.runtime.sync.checks import option_facts
from fxvae.runtime.sync.groups import find_group
from fxvae.support._torch import explaining_missing_names
from fxvae.support._torch.dynamo import uncompiled
from fxvae.support.messages import spelling_hint
from fxvae.workers.controller import Controller, check_ranks
from fxvae.workers.pool import Pool
from fxvae.workers.queue import Queue
from fxvae.workers.rendezvous import meet
from fxvae.workers.worker import Worker

_USUAL_METHODS = ("decode", "encode")
#: The handle of each parallelized VAE, by the VAE's id. The VAE's methods keep it alive.
_handles: WeakValueDictionary[int, Handle] = WeakValueDictionary()


@explaining_missing_names()
def parallelize(
    vae_or_pipeline: Any,
    /,
    *,
    methods: str | Iterable[str] | None = None,
    devices: str | Iterable[str | int | torch.device] | None = None,
    leader_computes: bool = True,
    max_queued: int = 16,
    **options: Any,
) -> Handle:
    """Split a VAE's methods across the ranks, in place.

    With ``devices``, one ordinary process is enough. Under torchrun this starts the process group
    if there is none. Then all ranks must make the same calls, unless ``inputs="leader"`` lets the
    first one call alone. A second call for the same VAE replaces the first.

    Args:
        vae_or_pipeline: A module, any other object that has the methods, or a pipeline that has
            either as its ``vae``.
        methods: The methods to split. By default ``decode`` and ``encode``, of those that exist.
            A generator is split for each item.
        devices: ``"all"`` accelerators, or a list such as ``["cuda:0", "cuda:1"]``. This process
            leads, on the model's own device, and starts a worker for each other one.
        leader_computes: With False, a leader only sends arguments and receives results.
        max_queued: How many of a leader's requests may wait for their turn.
        options: Those of the backend. In a pipeline ``output`` does not apply to
            encoding, as the denoiser of every rank needs the whole of the latents.

    Returns:
        A handle that warms the VAE up, reports on its last call, and undoes the change.

    Example:
        >>> fxvae.parallelize(pipe, devices="all")
        >>> fxvae.parallelize(pipe)  # under torchrun
        >>> fxvae.parallelize(decoder, methods=("forward", "tiled_decode"), mode="max-autotune")
    """
    vae, names = _find_vae(vae_or_pipeline, None if methods is None else _names(methods))
    home = first_weight(models_of(vae)).device
    parsed = Options.parse({**options, "devices": devices}, controllers=["devices", "leader"])
    computes, capacity = SWITCH("leader_computes", leader_computes), COUNT("max_queued", max_queued)
    if not (computes or parsed.has_controller):
        raise OptionError('leader_computes=False needs a leader: inputs="leader", or devices.')
    chosen = chosen_devices(parsed.devices, home) if parsed.devices else None
    if not chosen:
        ensure_group(home)
    check_ranks(parsed, len(chosen) if chosen else find_group(parsed.group).size, computes)
    heartbeat.start()
    report_plans_on_request()
    if earlier := _handles.get(id(vae)):
        earlier.remove()
    role: Controller | Worker | None = None
    if chosen:
        role = Controller.on(chosen, computes, parsed)
    elif parsed.has_controller:
        role = _role_in_job(vae, names, parsed, computes)
    is_pipeline = vae is not vae_or_pipeline and not isinstance(vae_or_pipeline, nn.Module)
    pipeline = type(vae_or_pipeline)
    queue = Queue(capacity, parsed.timeout)
    handle = _handles[id(vae)] = Handle(vae, names, parsed, is_pipeline, pipeline, role, queue)
    return handle


def _role_in_job(
    vae: Any, names: Sequence[str], options: Options, leader_computes: bool
) -> Controller | Worker:
    """Link the ranks of a job. The first becomes the controller, and each other one a worker."""
    group = find_group(options.group)
    facts = {"the methods": repr(names), "leader_computes": str(leader_computes)}
    if group.size == 1:
        return Controller(None)
    rendezvous, links = meet(group, option_facts(options) | facts, leader_computes, options.timeout)
    if group.rank:
        return Worker(links.popitem()[1], rendezvous, options, partial(weights_of, vae))
    controller = Controller(Pool(links, rendezvous))
    atexit.register(controller.dismiss)  # Before the default group ends, which may wait for them.
    return controller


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
