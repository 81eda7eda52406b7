"""Keeps the ranks that fxvae starts on one machine off its network."""

from __future__ import annotations

import socket
from datetime import timedelta

import torch.distributed as dist

LOOPBACK = "127.0.0.1"


def loopback_interface() -> str:
    """Return the name that gloo and NCCL know it by."""
    return next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), "lo")


def loopback_store(timeout: timedelta) -> dist.TCPStore:
    """Serve a store. Left to itself, torch's would listen on every interface."""
    listener = socket.create_server((LOOPBACK, 0))
    return dist.TCPStore(
        LOOPBACK,
        listener.getsockname()[1],
        is_master=True,
        timeout=timeout,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listener.detach(),
    )
