"""Fingerprints of tensors, cheap enough to take on every call."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from itertools import islice

import torch
import xxhash
from torch import Tensor

from fxvae.ir.digest import digest
from fxvae.support.buffers import bytes_of

#: Words that share one sum.
_ROW = 2**16
#: Rows worked on at once, which makes up for a kernel launch.
_ROWS = 64
_WORDS = {1: torch.uint8, 2: torch.int16}

#: By the id of each weight: the weight, which keeps that id from being reused, and its fingerprint.
_of_weights: ContextVar[dict[int, tuple[Tensor, str]] | None] = ContextVar("hashes", default=None)


def fingerprints(tensors: Iterable[Tensor]) -> list[str]:
    """Return a digest of the bits of each tensor, in index order. It waits for each device once."""
    given = list(tensors)
    on_devices = iter(fingerprints_by_sums([x for x in given if not x.is_cpu]))
    return [
        xxhash.xxh3_64_hexdigest(bytes_of(_flat(x))) if x.is_cpu else next(on_devices)
        for x in given
    ]


@contextmanager
def hashing_weights_once(known: dict[int, tuple[Tensor, str]] | None = None) -> Iterator[None]:
    """Wrap one run of a graph, so that all who check its weights share their fingerprints.

    They are kept in ``known``, which may have some already.
    """
    token = _of_weights.set({} if known is None else known)
    try:
        yield
    finally:
        _of_weights.reset(token)


def weight_fingerprints(weights: Sequence[Tensor]) -> list[str]:
    """Return the fingerprint of each weight in the order of its memory, which needs no copy."""
    known = _of_weights.get()
    known = {} if known is None else known
    new = {id(x): x for x in weights if id(x) not in known}
    found = fingerprints(map(_in_memory_order, new.values()))
    known |= {id(x): (x, own) for x, own in zip(new.values(), found, strict=True)}
    return [known[id(x)][1] for x in weights]


def fingerprints_by_sums(tensors: Sequence[Tensor]) -> list[str]:
    """Take the fingerprints with ops that any device has.

    A row of words w is reduced to Σ wᵢ·mᵢ mod 2⁶⁴, with random odd mᵢ. Integer sums are the same
    in any order, so threads and devices do not matter, and a NaN is a word like any other.
    """
    sums = [list(_row_sums(tensor)) for tensor in tensors]
    on_host = {}
    for device in {tensor.device for tensor, parts in zip(tensors, sums, strict=True) if parts}:
        together = torch.cat([part for parts in sums for part in parts if part.device == device])
        on_host[device] = iter(together.tolist())
    return [
        digest(islice(on_host.get(tensor.device, ()), sum(map(len, parts))))
        for tensor, parts in zip(tensors, sums, strict=True)
    ]


def _in_memory_order(x: Tensor) -> Tensor:
    """Return a view that is contiguous if ``x`` is dense, and so is read without a copy."""
    return x if x.is_contiguous() else x.permute(x.dim_order())


def _flat(tensor: Tensor) -> Tensor:
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,))  # A single element may have any stride.


def _row_sums(tensor: Tensor) -> Iterator[Tensor]:
    if tensor.is_meta or not tensor.numel():
        return
    flat = _flat(tensor)
    words = flat.view(_WORDS.get(flat.element_size(), torch.int32))
    multipliers = _multipliers(tensor.device)
    whole = len(words) - len(words) % _ROW
    if whole:
        for rows in words[:whole].view(-1, _ROW).split(_ROWS):
            yield rows.long().mul_(multipliers).sum(1)
    if rest := len(words) - whole:
        yield words[whole:].long().mul_(multipliers[:rest]).sum(0, keepdim=True)


@cache
def _multipliers(device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    drawn = torch.randint(-(2**62), 2**62, [_ROW], generator=generator, device="cpu")
    return (drawn * 2 + 1).to(device)
