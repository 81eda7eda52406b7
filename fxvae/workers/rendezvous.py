"""Links the first rank of a job's process group to each of the others."""

from __future__ import annotations

import hmac
import os
import secrets
import socket
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress

import torch.distributed as dist

from fxvae.errors import GroupError, MissingRankError
from fxvae.runtime.sync.consistency import Facts, sync_call
from fxvae.support.group_info import GroupInfo
from fxvae.support.loopback import LOOPBACK
from fxvae.support.messages import listed
from fxvae.workers.group import Rendezvous
from fxvae.workers.link import Link

#: The seconds that a caller gets to say which rank it is.
_GREETING = 5.0


def meet(
    group: GroupInfo, facts: Facts, leader_computes: bool, timeout: float
) -> tuple[Rendezvous, dict[int, Link]]:
    """Return the rendezvous, and this rank's links. All ranks call this, with equal ``facts``."""
    process_group = group.process_group
    assert process_group
    ranks = dist.get_process_group_ranks(process_group)
    leader, own = ranks[0], ranks[group.rank]
    with sync_call(group, timeout) as sync, ExitStack() as listening:
        advice = "Every rank must call parallelize, with the same methods and options."
        hosts = sync.agree(facts, advice, socket.gethostname())
        invitation = None
        if own == leader:
            is_local = len(set(hosts)) == 1
            interface = LOOPBACK if is_local else ""
            listener = listening.enter_context(socket.create_server((interface, 0)))
            host = LOOPBACK if is_local else _own_address(own)
            invitation = host, listener.getsockname()[1], [secrets.token_hex() for _ in ranks]
        host, port, passwords = sync.share(invitation)[0]
        if own != leader:
            connections = {leader: _call(host, port, passwords[group.rank], timeout)}
        sync.share(None)  # A rank that cannot connect has said so by now.
        if own == leader:
            connections = _accept(
                listener, dict(zip(ranks[1:], passwords[1:], strict=True)), timeout
            )
    for connection in connections.values():
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
    store, backends = process_group.get_group_store(), dist.get_backend_config(process_group)
    links = {rank: Link(connection, timeout) for rank, connection in connections.items()}
    return Rendezvous(store, backends, ranks, own, leader_computes, timeout), links


def _own_address(rank: int) -> str:
    """Rank 0 is where the ranks have met before."""
    return (
        os.environ["MASTER_ADDR"] if rank == 0 and "MASTER_ADDR" in os.environ else socket.getfqdn()
    )


def _call(host: str, port: int, password: str, timeout: float) -> socket.socket:
    try:
        connection = socket.create_connection((host, port), timeout)
        connection.sendall(password.encode())
    except OSError as error:
        raise GroupError(f"Cannot reach the leader at {host}:{port}: {error}") from error
    return connection


def _accept(
    listener: socket.socket, passwords: Mapping[int, str], timeout: float
) -> dict[int, socket.socket]:
    """Wait for each rank, which shows its password. Any other caller is hung up on."""
    found: dict[int, socket.socket] = {}
    deadline = time.monotonic() + timeout
    listener.settimeout(_GREETING)
    while absent := {rank: word.encode() for rank, word in passwords.items() if rank not in found}:
        if time.monotonic() > deadline:
            raise MissingRankError(
                f"{listed('rank', absent).capitalize()} did not reach the leader."
            )
        with suppress(OSError), ExitStack() as hanging_up:
            connection = hanging_up.enter_context(listener.accept()[0])
            connection.settimeout(_GREETING)
            said = connection.recv(len(next(iter(absent.values()))), socket.MSG_WAITALL)
            for rank in (rank for rank, word in absent.items() if hmac.compare_digest(word, said)):
                found[rank] = connection
                hanging_up.pop_all()
    return found
