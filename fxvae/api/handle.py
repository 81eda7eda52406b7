"""The handle that ``fxvae.parallelize`` returns."""

from __future__ import annotations

import dataclasses
import inspect
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from fxvae.errors import InputError
from fxvae.frontend.controlled import ControlledMethod, FollowerMethod
from fxvae.frontend.levels import AsReturned, Levels
from fxvae.frontend.methods import SplitMethod
from fxvae.frontend.models import models_of
from fxvae.frontend.offloading import like_weights
from fxvae.frontend.scalars import use_python_scalars
from fxvae.frontend.sharing import replace
from fxvae.frontend.stream import Stream
from fxvae.frontend.upcasting import in_float32, may_upcast
from fxvae.options import Options
from fxvae.options.parsers import SECONDS
from fxvae.report.explanation import Explanation
from fxvae.runtime.cache import max_plans
from fxvae.runtime.graphs.policy import calls_to_warm_up
from fxvae.runtime.observation import Observation
from fxvae.runtime.rng import keeping_random_state
from fxvae.runtime.sync.groups import find_group
from fxvae.support._torch.dispatch import tree_leaves, tree_map
from fxvae.support.once import warn_once
from fxvae.tuning.bar import OnProgress, progress_bar
from fxvae.tuning.outcome import Tuning
from fxvae.tuning.trials import Subject
from fxvae.tuning.tuner import Tuner
from fxvae.workers.controller import Controller
from fxvae.workers.queue import Queue
from fxvae.workers.worker import Worker


class Handle:
    """Controls a parallelized VAE. As a context manager, it calls :meth:`remove` on exit."""

    def __init__(
        self,
        vae: Any,
        methods: Sequence[str],
        options: Options,
        in_pipeline: bool,
        pipeline_type: type,
        role: Controller | Worker | None,
        queue: Queue,
    ) -> None:
        self._vae, self._in_pipeline, self._pipeline_type = vae, in_pipeline, pipeline_type
        self._role, self._queue, self._options = role, queue, options
        self._last = Observation()
        self._methods: dict[str, SplitMethod | FollowerMethod] = {}
        with ExitStack() as changes:
            if role:
                changes.callback(role.close)
            changes.callback(use_python_scalars(vae))
            for name in methods:
                self._methods[name] = method = self._wrapper(name, options)
                replace(changes, vae, name, method)
                changes.callback(method.remove)
            changes.callback(queue.close)
            self._changes = changes.pop_all()
        if isinstance(role, Controller):
            weakref.finalize(self, role.dismiss).atexit = False

    @property
    def was_split(self) -> bool:
        """Whether several ranks shared the last call, as :attr:`Observation.was_split` has it."""
        return self._last_call.was_split

    @property
    def explanation(self) -> Explanation | None:
        """How the last call was split. None before the first."""
        return self._last_call.explanation

    def serve(self) -> None:
        """Join the leader's calls, until it calls :meth:`remove` or exits. Then remove this too.

        Under ``inputs="leader"``, every rank but the first calls this. It waits without limit.

        Example:
            >>> handle = fxvae.parallelize(vae, inputs="leader")
            >>> if dist.get_rank() == 0:
            ...     image = vae.decode(z).sample
            ...     handle.remove()
            ... else:
            ...     handle.serve()
        """
        if not isinstance(self._role, Worker):
            raise InputError(
                "This rank is the leader: it calls the VAE, and the others serve."
                if self._role
                else 'serve() needs a leader: fxvae.parallelize(vae, inputs="leader").'
            )
        with self:
            self._role.serve()

    def submit(self, *args: Any, method: str | None = None, **kwargs: Any) -> Future[Any]:
        """On a leader, queue a call, and return its future at once.

        The tensors are copied. A request that has not begun can be cancelled. If the queue is full
        this waits for room, and raises ``QueueFullError`` after ``timeout``.

        Args:
            args: These go to the method, as do ``kwargs``.
            method: By default ``decode``, or else the first method that is split.

        Example:
            >>> handle = fxvae.parallelize(vae, devices="all", leader_computes=False)
            >>> futures = [handle.submit(denoise(prompt)) for prompt in prompts]
        """
        chosen = self._methods[self._named(method, "submit")]
        if not isinstance(chosen, ControlledMethod):
            raise InputError(
                'submit() needs a leader: parallelize with devices, or inputs="leader".'
            )
        return chosen.submit(args, kwargs)

    def warm_up(self, shapes: Iterable[Any], method: str | None = None, **kwargs: Any) -> None:
        """Compile and capture before the first request, by calling a method on all calling ranks.

        Args:
            shapes: One entry for each call: the shape of the first argument, or an example of it,
                which is a tensor or a list of tensors.
            method: By default ``decode``, or else the first method that is split.
            kwargs: These go to the method. Calls with other arguments compile again.

        Example:
            >>> fxvae.parallelize(pipe).warm_up([(1, 4, 64, 64), (1, 4, 128, 128)])
        """
        method = self._named(method, "warm up")
        like, call = like_weights(models_of(self._vae)), self._bound(method, kwargs)
        examples = self._examples(shapes, "warm_up", like.new_zeros)
        _warn_past_limit(len(examples))
        with torch.no_grad(), keeping_random_state(like.device):
            for example, is_upcast in examples:
                with self._in_precision(is_upcast):
                    for _ in range(
                        1 if is_upcast else calls_to_warm_up(self._options, like.device)
                    ):
                        call(example)

    def tune(
        self,
        shapes: Iterable[Any],
        method: str | None = None,
        *,
        budget: float = 300,
        on_progress: OnProgress | None = None,
        **kwargs: Any,
    ) -> list[Tuning]:
        """Time the planner's choices on this machine, keep the winners on disk, and warm up.

        From then on ``"auto"`` options take them, in any process with the same kind of device,
        number of ranks and versions. All calling ranks must call this. Other requests wait for it.

        Args:
            shapes: As :meth:`warm_up` takes them. A shape stands for noise.
            method: By default ``decode``, or else the first method that is split.
            budget: The seconds after which no further candidate begins.
            on_progress: Is called with each stage and the fraction that is done, in place of a bar.
            kwargs: These go to the method.

        Returns:
            For each call, its ``seconds``, its ``untuned_seconds``, and what was ``measured``.

        Example:
            >>> for tuning in fxvae.parallelize(vae, devices="all").tune([(1, 4, 128, 128)]):
            ...     print(tuning)
        """
        name, shapes = self._named(method, "tune"), list(shapes)
        if not isinstance(split := self._methods[name], SplitMethod):
            raise InputError("Only the leader calls tune(). Every other rank calls handle.serve().")
        if not (on_progress is None or callable(on_progress)):
            raise InputError(f"on_progress={on_progress!r} is not valid. Pass a function.")
        like, call = like_weights(models_of(self._vae)), self._bound(name, kwargs)
        examples = self._examples(shapes, "tune", partial(_noise, like))
        budget, found = SECONDS("budget", budget), []
        with ExitStack() as stack, torch.no_grad(), keeping_random_state(like.device):
            stack.enter_context(self._queue.turn())
            is_first = find_group(split.options.group).rank == 0
            show = on_progress or stack.enter_context(progress_bar(is_first))
            tuner = Tuner(name, split.options, len(examples), budget, show)
            for example, is_upcast in examples:
                with self._in_precision(is_upcast):
                    dtype = torch.float32 if is_upcast else like.dtype
                    found.append(tuner.tune(Subject(call, example, like.device, dtype)))
            self.warm_up(shapes, name, **kwargs)
        return found

    def frames(
        self, *args: Any, method: str | None = None, **kwargs: Any
    ) -> Generator[Tensor, None, None]:
        """Decode, and yield the frames as soon as the model has finished them.

        Each item is uint8 ``[B, T, H, W, C]`` in host memory, with the levels
        ``round(255 * clamp(x / 2 + 0.5, 0, 1))``. A picture has T = 1. A clip that is not replayed
        comes as one item. Closing or dropping the generator cancels the rest.

        Args:
            args: These go to the method, as do ``kwargs``.
            method: By default ``decode``, or else the first method that is split.

        Example:
            >>> for frames in fxvae.parallelize(vae, devices="all").frames(latents):
            ...     writer.write(frames[0].numpy())
        """
        chosen = self._methods[self._named(method, "take frames of")]
        return chosen.frames(args, kwargs, self._queue, Levels(self._vae))

    def stream(self, method: str | None = None, *, dim: int = -3) -> Stream:
        """Open a stream, which decodes or encodes a clip piece by piece. Any number may be open.

        A model whose frames depend on later ones is refused, with the reason.

        Args:
            method: The method that the stream calls. By default its ``decode`` and ``encode`` call
                those of the same names, or else the first method that is split.
            dim: The dim of the pieces that has the frames.

        Example:
            >>> with fxvae.parallelize(vae).stream() as stream:
            ...     for z in latent_frames:
            ...         show(stream.decode(z).sample)
        """
        name = self._named(method, "stream")
        streamer = self._methods[name].streamer(dim)
        has_both = method is None and name != "encode" and "encode" in self._methods
        return Stream(streamer, self._methods["encode"].streamer(dim) if has_both else streamer)

    def remove(self) -> None:
        """Restore the VAE's own methods. A process group that was started stays up.

        A leader first finishes the requests that it has accepted, and then dismisses the others.
        """
        self._changes.close()
        self._methods.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def _pieces(self, latents: Tensor) -> Generator[Any, None, None]:
        """Like :meth:`frames`, but each item is what ``decode`` would return for its frames."""
        return self._methods["decode"].frames((latents,), {}, self._queue, AsReturned())

    @property
    def _last_call(self) -> Observation:
        return self._role.last if isinstance(self._role, Worker) else self._last

    def _wrapper(self, name: str, options: Options) -> SplitMethod | FollowerMethod:
        if isinstance(self._role, Worker):
            return FollowerMethod(self._vae, name)
        if self._role:
            return ControlledMethod(self._vae, name, options, self._note, self._role, self._queue)
        if self._in_pipeline and "encode" in name:  # The denoiser of every rank needs the latents.
            options = dataclasses.replace(options, output="all")
        fills_blanks = self._in_pipeline and options.output == "first"
        return SplitMethod(self._vae, name, options, self._note, fills_blanks)

    def _named(self, method: str | None, verb: str) -> str:
        if method is None:
            method = "decode" if "decode" in self._methods else next(iter(self._methods), "decode")
        if method not in self._methods:
            split = " and ".join(self._methods) or "nothing, since it was removed"
            raise InputError(f"Cannot {verb} {method!r}: this handle splits {split}.")
        return method

    def _bound(self, method: str, kwargs: dict[str, Any]) -> Callable[[Any], Any]:
        """Return a method as a function of its first argument, which runs to its end."""
        call = self._methods[method]
        as_in_pipelines = self._in_pipeline and method == "decode"
        if as_in_pipelines and "return_dict" in inspect.signature(call).parameters:
            kwargs = {"return_dict": False, **kwargs}
        return partial(_call_to_the_end, call, kwargs)

    def _examples(
        self, shapes: Iterable[Any], caller: str, make: Callable[[Sequence[int]], Tensor]
    ) -> list[tuple[Any, bool]]:
        """Return each call's first argument, and whether a pipeline would upcast the VAE for it."""
        is_half = like_weights(models_of(self._vae)).dtype == torch.float16
        upcasts, found = is_half and may_upcast(self._vae, self._pipeline_type), []
        for example in [_checked(each, caller) for each in shapes]:
            first = make(example) if _is_shape(example) else example
            if not upcasts or torch.float32 not in {x.dtype for x in tree_leaves(first)}:
                found.append((first, False))
            if upcasts:
                found.append((tree_map(_upcast, first), True))
        return found

    def _in_precision(self, is_upcast: bool) -> AbstractContextManager[object]:
        return in_float32(models_of(self._vae)) if is_upcast else nullcontext()

    def _note(self, observation: Observation) -> None:
        self._last = observation


def _is_shape(example: Any) -> bool:
    return isinstance(example, Sequence) and all(type(n) is int and n > 0 for n in example)


def _checked(example: Any, caller: str) -> Any:
    if not (_is_shape(example) or all(isinstance(x, Tensor) for x in tree_leaves(example))):
        raise InputError(
            f"{caller} takes a list of shapes, such as [(1, 4, 64, 64)], but one is {example!r}."
        )
    return example


def _warn_past_limit(calls: int) -> None:
    if calls > max_plans():
        warn_once(
            "warm-up",
            f"This warm-up makes {calls} kinds of call, but a process keeps the plans of "
            f"{max_plans()}, so the first will compile again. Raise FXVAE_MAX_PLANS.",
        )


def _upcast(x: Tensor) -> Tensor:
    return x.float() if x.is_floating_point() else x


def _noise(like: Tensor, shape: Sequence[int]) -> Tensor:
    """Return the same values on every rank."""
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu")
    return noise.to(like.device, like.dtype)


def _call_to_the_end(method: Callable[..., Any], kwargs: Mapping[str, Any], first: Any) -> Any:
    """Return a method's result, or a generator's last item."""
    result = method(first, **kwargs)
    return list(deque(result, maxlen=1)) if inspect.isgenerator(result) else result
