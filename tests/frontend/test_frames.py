"""``handle.frames``: 8-bit frames on the host, as they are finished."""

import gc
import threading
import warnings
from collections import namedtuple
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from accelerate import cpu_offload
from torch import nn

import fxvae
from fxvae.frontend import clips
from fxvae.runtime import loading
from fxvae.runtime.chunked import Cursor
from tests.models.layers import Causal
from tests.models.looping import Looping, counting, is_replayed, latents
from tests.ranks import on_ranks
from tests.smallest import SMALLEST


def assert_levels(pieces, pixels):
    """Only a value that is within rounding of the middle of two levels may take either."""
    clip = pixels.detach() if pixels.ndim == 5 else pixels.detach().unsqueeze(2)
    exact = (clip.double() / 2 + 0.5).clamp(0, 1).permute(0, 2, 3, 4, 1) * 255
    assert all(x.dtype == torch.uint8 and x.is_contiguous() for x in pieces)
    torch.testing.assert_close(torch.cat(pieces, 1).double(), exact, rtol=0, atol=0.51)


@pytest.mark.parametrize("name", ["wan21", "sd"])
def test_a_model_of_diffusers(name):
    case = SMALLEST[name]
    vae, z = case.build(), case.latent(4, 6, 6 if name == "wan21" else None)
    expected = case.decode(vae, z)
    pieces = list(fxvae.parallelize(vae, compiler="eager").frames(z))
    assert_levels(pieces, expected)
    assert len(pieces) == (6 if name == "wan21" else 1)


def test_the_default_compiler_and_a_new_length():
    model = Looping(lambda y, _: 3 * y)
    plain, handle = model.decode, fxvae.parallelize(model)
    assert_levels(list(handle.frames(latents(6))), plain(latents(6)))
    with counting(loading, "compile_rank") as compiled, counting(clips, "record") as traced:
        assert_levels(list(handle.frames(z=latents(9))), plain(latents(9)))
    assert compiled.call_count == traced.call_count == 0


Pair = namedtuple("Pair", "loss pixels")


class Returning(nn.Module):
    def __init__(self, wrap):
        super().__init__()
        self.conv, self.wrap = nn.Conv3d(2, 3, 1), wrap

    def decode(self, z):
        return self.wrap(self.conv(z))

    def pieces(self, z):
        for piece in z.split(1, 2):
            yield self.decode(piece)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: (x,),
        lambda x: {"other": x * 0, "sample": x},
        lambda x: Pair(x.mean(), x),
        lambda x: SimpleNamespace(count=1, video=x),
        lambda x: list(x.unbind(0)),
    ],
    ids=["tuple", "dict", "named tuple", "object", "list of clips"],
)
def test_every_kind_of_result(wrap):
    model, z = Returning(wrap), torch.randn(2, 2, 2, 4, 4)
    with warnings.catch_warnings(action="error", category=fxvae.FxvaeWarning):
        assert_levels(list(fxvae.parallelize(model, compiler="eager").frames(z)), model.conv(z))


def test_a_generator_and_what_has_no_pictures():
    model, z = Returning(lambda x: x), torch.randn(2, 2, 2, 4, 4)
    handle = fxvae.parallelize(model, methods=["decode", "pieces"], compiler="eager")
    assert_levels(list(handle.frames(z, method="pieces")), model.conv(z))
    with pytest.raises(TypeError):
        handle.frames(z, unknown=1)
    model.wrap = lambda x: x.flatten(2)
    with pytest.raises(fxvae.InputError, match=r"returns \[2, 3, 32\]"):
        next(handle.frames(z))


@pytest.mark.parametrize("offloads", [False, True])
def test_the_call_is_fixed_by_its_first_piece_and_the_next_follows_changes(offloads):
    model, z = Causal(), latents(6)
    expected = model.decode(z)
    if offloads:
        cpu_offload(model, torch.device("cpu"))
    handle = fxvae.parallelize(model, compiler="eager")
    with torch.inference_mode():
        first = next(frames := handle.frames(z))
    z.zero_()
    model.mode = "replicate"
    if not offloads:
        model.double()
    assert_levels([first, *frames], expected)
    z = latents(6).to(model.last.weight.dtype)
    assert_levels(list(handle.frames(z)), Causal(mode="replicate").decode(latents(6)))


def ahead_by_one_and_cancelled(**options):
    model, z = Looping(), latents(8)
    expected, began, advance = model.decode(z), threading.Semaphore(0), Cursor.advance
    with fxvae.parallelize(model, compiler="eager", **options) as handle:
        if options and dist.get_rank():
            return handle.serve()
        fractions = []
        with fxvae.observe(on_progress=fractions.append):
            assert_levels(list(handle.frames(z)), expected)
        assert fractions == [0, 1 / 16, *(done / 8 for done in range(1, 9))]
        assert is_replayed(handle)

        with mock.patch.object(Cursor, "advance", lambda *a: began.release() or advance(*a)):
            next(frames := handle.frames(z))
            assert all(began.acquire(timeout=60) for _ in range(2))
        # The open generator holds nothing that another call needs.
        torch.testing.assert_close(model.decode(z), expected)
        with counting(Cursor, "advance") as chunks:
            del frames
            handle.remove()
        assert chunks.call_count == 0
        with pytest.raises(fxvae.InputError, match="removed"):
            handle.frames(z)
    return None


def test_one_process_decodes_one_chunk_ahead():
    ahead_by_one_and_cancelled()


def under_a_leader():
    for computes in (True, False):
        ahead_by_one_and_cancelled(inputs="leader", leader_computes=computes)


def test_a_leader_decodes_one_chunk_ahead():
    on_ranks(2, under_a_leader)


def among_peers():
    model, z, rank = Causal(), latents(6), dist.get_rank()
    expected = model.decode(z)
    for output in ("first", "local", "all"):
        handle = fxvae.parallelize(model, compiler="eager", output=output, grid=(2, 1), timeout=20)
        own = {"all": expected, "first": expected[rank:], "local": expected.chunk(2, 3)[rank]}
        assert_levels(list(handle.frames(z)), own[output])
        deliveries = [x.plan for x in handle.explanation._partitions if x.role == "delivery"]
        assert {x.dtype for plan in deliveries for x in plan.given.values()} == {torch.uint8}

    frames = handle.frames(z)
    next(frames)
    with counting(Cursor, "advance") as chunks:
        if rank:
            with pytest.raises(fxvae.RankFailedError, match="Rank 0 left the loop"):
                next(frames)
        del frames
        gc.collect()
    assert chunks.call_count == 0
    for _ in handle.frames(z):
        break
    assert_levels(list(handle.frames(z)), expected)


def test_peers_gather_only_levels_and_one_of_them_may_cancel():
    on_ranks(2, among_peers)
