"""Keeps the ranks that fxvae starts on one machine off its network, and from its other users."""

from __future__ import annotations

import socket
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

LOOPBACK = "127.0.0.1"


def loopback_interface() -> str:
    """Return the name that gloo and NCCL know it by."""
    return next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), "lo")


def store_in(folder: str | Path, timeout: timedelta) -> dist.Store:
    """Open the store that ranks share in a private folder. One on a port would answer anybody."""
    store = dist.FileStore(str(Path(folder, "store")), -1)
    store.set_timeout(timeout)
    return store
