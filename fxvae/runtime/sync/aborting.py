"""Frees the ranks of an HCCL group that wait for one which has failed between two collectives.

That rank cannot go through the rest with zeros, as ``recovery`` has it do: the collectives inside a
GE or ACL graph are not counted, and match only those of a like graph. So all ranks abort the
communicator, and the next collective opens a new one.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch
import torch.distributed as dist

from fxvae.support._torch.distributed import abort, backend_of, forget_hccl_address

#: Seconds between two looks at the store.
_INTERVAL = 0.2


class Abort:
    """One rank's side in one call. ``call`` is a number that all ranks know it by."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device, call: int) -> None:
        self._group, self._device, self._key = group, device, f"fxvae/aborted/{call}"
        self._lock, self._is_done = threading.Lock(), False

    @contextmanager
    def watching(self, others_go_on: Callable[[BaseException], bool]) -> Iterator[None]:
        """Wrap launches, during which this thread may come to wait for its device."""
        has_left = threading.Event()
        watcher = threading.Thread(
            target=self._watch, args=(has_left,), name="fxvae-watch", daemon=True
        )
        watcher.start()
        try:
            yield
        except BaseException as error:
            others_go_on(error)  # Those that wait at a checkpoint must find the error there.
            raise
        finally:
            has_left.set()

    def ask_of_all(self) -> None:
        """Tell the others to abort. It comes before they hear of the error, and so try again."""
        with suppress(RuntimeError):  # The store may be gone with its rank.
            if not self._is_done:
                forget_hccl_address(backend_of(self._group, self._device))
                self._group.get_group_store().set(self._key, "")

    def carry_out(self) -> None:
        with self._lock:
            if not self._is_done:
                self._is_done = True
                abort(self._group, self._device)

    def _watch(self, has_left: threading.Event) -> None:
        with suppress(RuntimeError):
            while not has_left.wait(_INTERVAL):
                if self._group.get_group_store().check([self._key]):
                    torch.get_device_module(self._device).set_device(self._device)
                    self.carry_out()
                    return
