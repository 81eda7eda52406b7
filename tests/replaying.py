"""Device graphs on a CPU: a recorder that replays calls on fixed buffers, as CUDA does.

Nothing takes effect while it records. It knows memory from outside only by its address, and raises
if that has been freed. Each replay first spoils all memory of its pool. A hash is read late, as on
an accelerator.
"""

import threading
import weakref
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from fxvae.ir.fingerprint import Hasher
from fxvae.runtime import chunked
from fxvae.runtime.graphs import policy, pool
from fxvae.runtime.graphs.recorder import RECORDERS
from fxvae.support.trees import leaves, map_leaves
from fxvae.targets.schedule import executor
from fxvae.targets.schedule.kernel import Launch
from fxvae.targets.schedule.winograd import convolve

_COLLECTIVES = torch.ops._c10d_functional
_this_thread = threading.local()


class Log(list):
    """What has happened, in order: "record", "replay", "hash" and "wait"."""

    def __init__(self):
        self.recordings = weakref.WeakSet()

    def take(self):
        events, self[:] = list(self), []
        return events


@contextmanager
def replaying(total_memory=2**40):
    """Give the CPU device graphs, which auto takes however few ops they have. Yield a ``Log``."""
    log = Log()

    def hasher(self, tensors, make=Hasher.__init__):
        make(self, tensors)
        self.is_asynchronous = True

    def start(self, tensors, start=Hasher.start):
        log.append("hash")
        return lambda pending=start(self, tensors): log.append("wait") or pending()  # noqa: B008

    def step(self, action, step, bind=executor._Frame._step):
        is_kernel = isinstance(step.action, Launch) or action is convolve
        return bind(self, partial(_launch, action) if is_kernel else action, step)

    with (
        mock.patch.dict(RECORDERS, cpu=lambda _: Recorder(log, total_memory)),
        mock.patch.object(pool, "_pools", weakref.WeakValueDictionary()),
        mock.patch.object(chunked, "_compiled", weakref.WeakValueDictionary()),
        mock.patch.multiple(Hasher, __init__=hasher, start=start),
        mock.patch.object(executor._Frame, "_step", step),
        mock.patch.object(policy, "_FEWEST_OPS", 0),
    ):
        yield log


class Recorder:
    backend = "gloo"

    def __init__(self, log, total_memory):
        self._log, self.total_memory = log, total_memory

    def record(self, run, beside):
        self._log.append("record")
        _this_thread.tape = tape = _Tape()
        try:
            with tape:
                outputs = run()
        finally:
            _this_thread.tape = None
        return Recording(self._log, tape, beside.pool if beside else weakref.WeakSet()), outputs

    def prepare(self, is_asked):
        return True

    def is_recording(self):
        return getattr(_this_thread, "tape", None) is not None


class _Ref(NamedTuple):
    """A tensor, in the storage with this id."""

    storage: int
    dtype: torch.dtype
    layout: tuple
    signs: tuple


class _Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.made = [], set()
        #: Each storage that a call has seen, with its size at that time.
        self.storages = {}

    def note(self, function, args, kwargs, results=()):
        self.calls.append((function, *map_leaves(self._ref, (args, kwargs, results), torch.Tensor)))

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, given = kwargs or {}, leaves((args, kwargs), torch.Tensor)
        if op is _COLLECTIVES.wait_tensor.default:
            return args[0]
        if op._schema.is_mutable:
            self.note(op, args, kwargs)
            return kwargs.get("out", args[0])
        if op.namespace == "_c10d_functional":
            results = torch.empty_like(op(args[0].to("meta"), *args[1:]), device="cpu")
        else:
            results = op(*args, **kwargs)  # For their layouts. The values are spoilt below.
        if not (tensors := leaves(results, torch.Tensor)):
            raise RuntimeError(f"{op} is not permitted while recording")
        if {x.untyped_storage() for x in tensors} <= {x.untyped_storage() for x in given}:
            return results
        self.note(op, args, kwargs, tensors)
        for x in tensors:
            self.made.add(id(x.untyped_storage()))
            _spoil(x.untyped_storage(), x.dtype)
        return results

    def _ref(self, x):
        storage = x.untyped_storage()
        self.storages[id(storage)] = storage, storage.nbytes()
        layout = x.storage_offset(), x.shape, x.stride()
        return _Ref(id(storage), x.dtype, layout, (x.is_conj(), x.is_neg()))


class Recording:
    def __init__(self, log, tape, shared):
        self._log, self._calls, self.pool = log, tape.calls, shared
        self.own, self._foreign = {}, {}
        for key, (storage, size) in tape.storages.items():
            if storage.nbytes() < size:  # A block of an arena, which has been freed since.
                self.own[key] = torch.UntypedStorage(size)
            elif key in tape.made:
                self.own[key] = storage
            else:
                self._foreign[key] = weakref.ref(storage), storage.data_ptr()
        shared.add(self)
        log.recordings.add(self)

    def replay(self):
        self._log.append("replay")
        for storage in [storage for each in self.pool for storage in each.own.values()]:
            _spoil(storage)
        with torch.inference_mode():
            for function, *recorded in self._calls:
                args, kwargs, buffers = map_leaves(self._tensor, recorded, _Ref)
                results = leaves(function(*args, **kwargs), torch.Tensor)
                if getattr(function, "namespace", "") == "_c10d_functional":
                    results = list(map(_COLLECTIVES.wait_tensor, results))
                for buffer, x in zip(buffers, results, strict=False):
                    buffer.copy_(x)

    def reset(self):
        self._calls = None
        self._log.recordings.discard(self)

    def _tensor(self, ref):
        if (storage := self.own.get(ref.storage)) is None:
            reference, address = self._foreign[ref.storage]
            storage = reference()
            assert storage is not None, "a graph reads memory that has been freed"
            assert storage.data_ptr() == address, "a graph reads memory that has moved"
        x = torch.empty(0, dtype=ref.dtype).set_(storage, *ref.layout)
        x = x.conj() if ref.signs[0] else x
        return torch._neg_view(x) if ref.signs[1] else x


def _launch(kernel, *args):
    if (tape := getattr(_this_thread, "tape", None)) is None:
        return kernel(*args)
    with _disable_current_modes():
        return tape.note(kernel, args, {})


def _spoil(storage, dtype=torch.float32):
    """All ones are a NaN. Integers may be indices, and so become zeros."""
    is_integer = not (dtype.is_floating_point or dtype.is_complex)
    storage.fill_(0 if is_integer else 255)
