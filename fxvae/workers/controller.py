"""The one process that runs the model's Python, and what keeps its workers going."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial

import torch

from fxvae.errors import GroupError, InputError, MissingRankError, OptionError
from fxvae.options import WORKER_OPTIONS, Options
from fxvae.runtime.devices import chosen_devices
from fxvae.support.group_info import GroupInfo, GroupSource
from fxvae.workers.channel import Remote
from fxvae.workers.pool import Pool
from fxvae.workers.processes import ProcessPool
from fxvae.workers.queue import REMOVED
from fxvae.workers.session import Session


class _Workers:
    """A controller's pool and session, which must be dismissed even once it is garbage."""

    def __init__(self, pool: Pool | None) -> None:
        self.pool, self.process = pool, os.getpid()
        self.session = Session(pool) if pool else None

    def dismiss(self, wait: bool) -> None:
        if not (self.pool and self.session) or os.getpid() != self.process:  # A fork has no say.
            return
        channel = self.session.channel
        channel.fail(partial(MissingRankError, "The workers have been dismissed."))
        channel.is_reported = True
        self.pool.close(wait)
        if wait:
            channel.join()


class Controller(GroupSource):
    """Stands in the option ``group``, and gives each call its ranks. With no pool it is alone."""

    def __init__(self, pool: Pool | None) -> None:
        self._workers, self._lock = _Workers(pool), threading.Lock()
        self._is_closed = False
        weakref.finalize(self, self._workers.dismiss, wait=False)

    @staticmethod
    def on(devices: Sequence[torch.device], computes: bool, options: Options) -> Controller:
        """Start a worker for each of ``devices`` but the first."""
        return Controller(ProcessPool(devices, computes, options) if len(devices) > 1 else None)

    def current(self) -> GroupInfo:
        """Return the session. One that has failed is replaced once a caller has been told."""
        workers = self._workers
        if os.getpid() != workers.process:
            raise GroupError("This process is a fork of the leader, and has none of its ranks.")
        with self._lock:
            if self._is_closed:
                raise InputError(REMOVED)
            if workers.session is None or workers.pool is None:
                return GroupInfo()
            channel = workers.session.channel
            if channel.groups and not channel.groups.exist:
                channel.fail(partial(MissingRankError, "The process groups have been destroyed."))
                channel.is_reported = True
            if channel.is_reported:
                workers.pool = workers.pool.renewed()
                workers.session = Session(workers.pool)
            return workers.session

    @property
    def device(self) -> torch.device | None:
        """This process's device, if the controller has chosen it."""
        return self._workers.pool.device if self._workers.pool else None

    def weights_in_use(self) -> set[Remote]:
        """Return a handle to the workers' copy of each weight that this process has in memory."""
        return self._workers.session.weights.in_use() if self._workers.session else set()

    def dismiss(self) -> None:
        """End the workers without waiting, as a finalizer must."""
        self._workers.dismiss(wait=False)

    def close(self) -> None:
        """End the workers, and leave no thread, socket or file of theirs behind."""
        with self._lock:
            self._is_closed = True
        self._workers.dismiss(wait=True)

    def taking_over(self, options: Options) -> Options:
        """Return the options for calls that this process makes alone. It gets all results."""
        return replace(options, group=self, devices=None, inputs="check", output="all")


def check_ranks(options: Options, processes: int, controller_computes: bool) -> None:
    """Raise unless the options suit the ranks that compute."""
    if processes == 1 and not controller_computes:
        raise OptionError("leader_computes=False needs another rank, and there is only one.")
    options.check_grid(processes - (not controller_computes))


def shared_controller(options: Options, home: torch.device) -> Controller:
    """Return the controller of all compiled functions that have these devices and this compiler."""
    key = repr(options.plain("devices", *WORKER_OPTIONS))
    with _sharing:
        if (controller := _shared.get(key)) is None:
            devices = chosen_devices(options.devices, home)
            check_ranks(options, len(devices), True)
            controller = _shared[key] = Controller.on(devices, True, options)
    return controller


def dismiss_shared() -> None:
    """End the workers of all compiled functions. A later call starts new ones."""
    with _sharing:
        controllers = list(_shared.values())
        _shared.clear()
    for controller in controllers:
        controller.dismiss()


_shared: weakref.WeakValueDictionary[Hashable, Controller] = weakref.WeakValueDictionary()
_sharing = threading.Lock()
