"""Models that tile by themselves, break the graph, use unknown ops or draw noise."""

import pytest
import torch
import torch.distributed as dist

import fxvae
from tests.models.decoder import (
    Decoder,
    assert_exact,
    assert_split_and_exact,
    latent,
    our_warnings,
    split,
)
from tests.ranks import on_ranks
from tests.zoo import ZOO, unwrap


def _with_tiling(lengths):
    case = ZOO["wan22"]
    vae, tile, stride = case.build(), 6 * case.scale, 4 * case.scale
    vae.enable_tiling(tile, tile, stride, stride)
    decode = split(vae.decode)
    with our_warnings() as said:
        for frames in lengths:
            z = case.latent(8, 4, frames)
            assert_split_and_exact(lambda z: unwrap(decode(z)), case.decode(vae, z), z)
    assert len([text for text in said if "disable_tiling() to remove the seams" in text]) == 1


@pytest.mark.parametrize(
    "lengths",
    [
        pytest.param([1, 2], marks=pytest.mark.slow),
        pytest.param([5], marks=pytest.mark.exhaustive),
    ],
)
def test_the_models_own_tiling_is_kept_with_a_hint(lengths):
    on_ranks(2, _with_tiling, lengths, seconds=500)


def _break(x):
    torch._dynamo.graph_break()
    return x


def _with_a_graph_break():
    model, z = Decoder(_break), latent()
    with our_warnings() as said:
        explanation = assert_split_and_exact(split(model.decode), model.decode(z), z)
    assert any("extra gather" in text for text in said)
    assert explanation.graphs == 2
    assert any("each ending in a gather" in text for text in explanation.warnings)
    with pytest.raises(fxvae.OptionError, match="unbroken graph"):
        split(model.decode, output="first")(z)


def _with_an_unknown_op():
    @torch.library.custom_op("faults::channel_norm", mutates_args=())
    def channel_norm(x: torch.Tensor) -> torch.Tensor:
        return x / x.norm(dim=1, keepdim=True)

    channel_norm.register_fake(torch.empty_like)
    model = Decoder(channel_norm)
    with our_warnings() as said:
        for z in (latent(), latent(8, 8), latent(5, 6)):
            gathered = assert_split_and_exact(split(model.decode), model.decode(z), z)
    assert len(said) == 1
    assert "faults.channel_norm" in said[0]
    with pytest.raises(fxvae.UnsupportedOpError, match=r"faults\.channel_norm"):
        split(model.decode, on_unsupported="error")(z)

    fxvae.register_rule(channel_norm)(lambda x: x / x.norm(dim=1, keepdim=True))
    torch.compiler.reset()
    ruled = assert_split_and_exact(split(model.decode, on_unsupported="error"), model.decode(z), z)
    assert "fallback" in gathered.rewrites
    assert "fallback" not in ruled.rewrites
    assert max(ruled.bytes_received) < max(gathered.bytes_received)


def _in_parts():
    _with_a_graph_break()
    _with_an_unknown_op()


def test_a_graph_break_and_an_unknown_op_are_exact_and_reported():
    on_ranks(2, _in_parts, seconds=240)


def _add_noise(x):
    return x + torch.randn_like(x)


def _with_noise():
    rank, z = dist.get_rank(), latent()
    model = Decoder(_add_noise)
    decode = split(model.decode)
    torch.manual_seed(0)
    expected, moved_on = [model.decode(z), model.decode(z)], torch.get_rng_state()

    for seed in (0, rank):
        own = torch.manual_seed(seed).get_state()
        for picture in expected:
            assert_split_and_exact(decode, picture, z)
        assert torch.equal(torch.get_rng_state(), own if seed else moved_on)

    # Noise that is drawn between two graphs is each rank's own.
    model.between = torch.compiler.disable(_add_noise)
    for inputs in ("check", "broadcast", "trust"):
        decode = split(model.decode, inputs=inputs)
        torch.manual_seed(rank)
        with pytest.raises(fxvae.MismatchError, match="seed all ranks alike"):
            decode(z)
    torch.manual_seed(0)
    assert_exact(decode(z), expected[0])


def test_noise_comes_from_the_first_rank_or_is_refused():
    on_ranks(2, _with_noise, seconds=240)


def _seeded_differently(name):
    case = ZOO[name]
    vae, z = case.build(), case.latent(8, 8)
    torch.manual_seed(0)
    expected = case.decode(vae, z)
    fxvae.parallelize(vae, compiler="eager")
    torch.manual_seed(dist.get_rank())
    try:
        assert_exact(case.decode(vae, z), expected)
    except fxvae.MismatchError:
        torch.manual_seed(0)
        assert_exact(case.decode(vae, z), expected)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["ltx_noise", "consistency"])
def test_real_decoders_that_draw_noise_give_one_picture_or_an_error(name):
    on_ranks(2, _seeded_differently, name, seconds=500)
