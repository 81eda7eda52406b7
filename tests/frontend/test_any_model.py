"""``parallelize`` on models as their authors write them: holders, other methods and generators."""

import inspect
import types

import numpy as np
import pytest
import torch
from accelerate import cpu_offload
from torch import nn

import fxvae
from tests.models.decoder import Decoder, assert_exact, latent
from tests.ranks import on_ranks


class Holder:
    """As Wan's own class: no module, with lists in and out, and statistics of its own."""

    def __init__(self):
        self.model, self.mean, self.clamps = Decoder(), torch.arange(4.0), np.bool_(True)

    def decode(self, zs):
        pictures = [self.model.decode(z[None] + self.mean.view(1, 4, 1, 1))[0] for z in zs]
        return [x.clamp_(-1, 1) if self.clamps else x for x in pictures]


class Streaming(Decoder):
    def forward(self, z):
        return self.decode(z)

    def decode_next(self, z):
        return self.decode(z) + 1

    def pieces(self, z):
        """Its layers are torch's own, which Dynamo does not compile when Python calls them."""
        self.begun = 0
        for part in z.split(1):
            self.begun += 1
            yield self.second(self.first(part))

    @torch.no_grad()
    def video(self, z):
        for piece in self.pieces(z):
            yield piece + self(z[:1])

    def lazily(self, z):
        return self.pieces(z)

    def in_bfloat16(self, z):
        with torch.autocast("cpu", torch.bfloat16):
            for part in z.split(1):
                yield self.decode(part)

    def dialogue(self, z):
        try:
            while True:
                try:
                    z = yield self.decode(z)
                except KeyError:
                    return "thrown"
        finally:
            self.closed = True


def batch():
    return torch.cat([latent(seed=seed) for seed in range(3)])


def assert_shared(handle, work):
    """Both ranks did half of all the work that one device would."""
    assert handle.was_split
    assert sum(handle.explanation.work) == work
    assert max(handle.explanation.work) < 0.6 * work


#: The multiply-adds of the decoder's two convolutions, for one latent.
WORK = 9 * 7 * 8 * 4 * 9 + 18 * 14 * 3 * 8 * 9
OPTIONS = {"compiler": "eager", "optimize": False, "timeout": 120}


def _holders():
    zs = list(batch()[:2])
    expected = Holder().decode(zs)
    for wrap in (lambda vae: vae, lambda vae: types.SimpleNamespace(vae=vae)):
        vae = Holder()
        cpu_offload(vae.model, torch.device("cpu"))
        with fxvae.parallelize(wrap(vae), **OPTIONS) as handle:
            handle.warm_up([zs])
            with torch.compiler.set_stance("fail_on_recompile"):
                assert_exact(torch.stack(vae.decode(zs)), torch.stack(expected))
            assert_shared(handle, 2 * WORK)
            assert handle.explanation.graphs == 1
        assert vars(vae).keys() == vars(Holder()).keys()


def _other_methods():
    vae, z = Streaming(), latent()
    expected = vae.decode(z)
    handle = fxvae.parallelize(vae, methods=("decode", "decode_next", "forward"), **OPTIONS)
    for call, offset in ((vae.decode_next, 1), (vae, 0), (vae.decode, 0)):
        assert_exact(call(z), expected + offset)
        assert_shared(handle, WORK)
        assert handle.explanation.graphs == 1  # One split method is part of another's graph.
    with fxvae.observe() as seen:  # But not of the graph of another compiler.
        assert_exact(torch.compile(lambda z: vae.decode(z + 0), backend="eager")(z), expected)
    assert seen.was_split


def _generators():
    vae, plain, z = Streaming(), Streaming(), batch()
    handle = fxvae.parallelize(vae, methods=("pieces", "video", "forward"), **OPTIONS)
    pieces = vae.pieces(z)
    assert inspect.isgenerator(pieces)
    for count, (piece, expected) in enumerate(zip(pieces, plain.pieces(z), strict=True), 1):
        assert_exact(piece, expected)
        assert vae.begun == count
        assert_shared(handle, count * WORK)
    assert_exact(torch.cat(list(vae.video(z))), torch.cat(list(plain.video(z))))
    assert_shared(handle, 6 * WORK)

    handle = fxvae.parallelize(vae, methods="lazily", **OPTIONS)
    assert_exact(torch.cat(list(vae.lazily(z))), plain.decode(z))
    assert_shared(handle, 3 * WORK)


def _all():
    _holders()
    _other_methods()
    _generators()


def test_holders_other_methods_and_generators_are_split():
    on_ranks(2, _all, seconds=240)


@torch.no_grad()
def test_a_generator_keeps_its_protocol_and_its_autocast():
    vae, plain = Streaming(), Streaming()
    handle = fxvae.parallelize(vae, methods=("dialogue", "in_bfloat16"), compiler="eager")
    assert [x.dtype for x in vae.in_bfloat16(batch())] == [torch.bfloat16] * 3
    assert not torch.is_autocast_enabled("cpu")

    dialogue = vae.dialogue(latent())
    next(dialogue)
    assert_exact(dialogue.send(latent(seed=2)), plain.decode(latent(seed=2)))
    assert handle.explanation.graphs == 2
    with pytest.raises(StopIteration, match="thrown"):
        dialogue.throw(KeyError())
    dialogue, vae.closed = vae.dialogue(latent()), False
    next(dialogue)
    dialogue.close()
    assert vae.closed

    handle.warm_up([(2, 4, 5, 5)], "in_bfloat16")
    assert handle.explanation.graphs == 2


@pytest.mark.parametrize(
    ("methods", "said"),
    [
        (("decode", "encode"), "Streaming has no method 'encode'"),
        (("decode_nxt",), "Did you mean 'decode_next'"),
        (("training",), "no method 'training'"),
        (("__call__",), '"forward"'),
        ((), "Pass names"),
        (3, "Pass names"),
    ],
)
def test_a_method_that_is_named_must_exist(methods, said):
    vae = Streaming()
    with pytest.raises(fxvae.InputError, match=said):
        fxvae.parallelize(vae, methods=methods)
    assert vars(vae).keys() == vars(Streaming()).keys()


@torch.no_grad()
def test_a_holder_leaves_alone_the_modules_that_it_only_refers_to():
    vae, denoiser = Holder(), nn.Linear(2, 2)
    vae.pipeline = types.SimpleNamespace(denoiser=cpu_offload(denoiser, torch.device("cpu")))
    denoiser._hf_hook.pre_forward = lambda _: pytest.fail("the denoiser was loaded")
    fxvae.parallelize(vae, compiler="eager")
    assert_exact(vae.decode(list(latent()))[0], Holder().decode(list(latent()))[0])
