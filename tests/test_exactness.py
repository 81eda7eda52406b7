"""Seams, odd sizes and unsplit calls that users of other parallel or tiled VAEs have met."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.ranks import on_ranks
from tests.splitting import check_split, relative_error, run_split, weight
from tests.zoo import ZOO

TOLERANCE = 1e-4
slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive


@torch.no_grad()
def check_decode(vae, z, grid):
    outcome = run_split(vae.decode, z, grid=grid)
    assert relative_error(outcome.result.sample, vae.decode(z).sample) <= TOLERANCE
    return outcome


@pytest.mark.parametrize("ranks", [2, 4])
def test_shards_with_different_statistics_keep_their_tone(ranks):
    z = ZOO["sd"].latent(32, 32) + torch.linspace(-3, 3, 32)[:, None]
    assert check_decode(ZOO["sd"].build(), z, ranks).plan.work_share < 1.1


@pytest.mark.parametrize(
    ("dtype", "means"),
    [(torch.bfloat16, [100] * 3), (torch.float16, [300] * 3), (torch.bfloat16, [100, -40, 7])],
)
def test_group_norm_in_half_precision_at_a_large_mean(dtype, means):
    offsets = torch.tensor(means).repeat_interleave(torch.tensor([13, 12, 12]))[:, None]
    x, affine = (torch.randn(2, 64, 37, 16) + offsets).to(dtype), weight(2, 64, dtype=dtype)

    def norm(x):
        return F.group_norm(x, 8, *affine.to(x.dtype))

    exact, outcome = norm(x.float()), run_split(norm, x, grid=(3, 1))
    assert outcome.exchanges == 1
    assert relative_error(outcome.result, exact) <= 2 * relative_error(norm(x), exact)


def _ranks(name, size, quick):
    """Each count from 2 to 8: one in CI, and the rest on request."""
    marks = dict.fromkeys(range(2, 9), exhaustive) | quick
    return [pytest.param(name, size, ranks, marks=mark) for ranks, mark in marks.items()]


@pytest.mark.parametrize(
    ("name", "size", "ranks"),
    [
        *_ranks("wan22", (45, 16), {2: slow}),
        *_ranks("qwenimage", (166, 6), {3: ()}),
    ],
)
def test_sizes_that_do_not_divide(name, size, ranks):
    assert check_decode(ZOO[name].build(), ZOO[name].latent(*size), ranks).plan.work_share < 1.2


@pytest.mark.parametrize(
    ("size", "grid", "strided_conv"),
    [
        ((72, 104), (2, 1), "channel_split"),
        ((37, 30), (1, 3), "halo"),
        pytest.param((72, 104), (1, 3), "halo", marks=exhaustive),
        pytest.param((39, 30), (3, 1), "channel_split", marks=exhaustive),
    ],
)
@torch.no_grad()
def test_encoding_any_size(size, grid, strided_conv):
    vae, x = ZOO["sd"].build(), torch.rand(1, 3, *size)
    outcome = run_split(vae.encode, x, grid=grid, strided_conv=strided_conv)
    ours, theirs = (
        result.latent_dist.sample(torch.Generator().manual_seed(1))
        for result in (outcome.result, vae.encode(x))
    )
    assert relative_error(ours, theirs) <= TOLERANCE


class CausalBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.conv = nn.GroupNorm(2, 4), nn.Conv3d(4, 4, 3)
        self.up = nn.Sequential(nn.Upsample(None, 2), nn.Conv2d(4, 2, 3, padding=1))

    def forward(self, x):
        x = x + self.conv(F.pad(self.norm(x), [1, 1, 1, 1, 2, 0]))
        return self.up(x.transpose(1, 2).flatten(0, 1))


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("frames", [1, 3])
@pytest.mark.parametrize("last_inputs", [False, True])
@pytest.mark.parametrize("last_weights", [False, True])
def test_any_memory_format(batch, frames, last_inputs, last_weights):
    model, x = CausalBlock().double(), torch.randn(batch, 4, frames, 7, 5).double()
    if last_weights:
        model.conv.to(memory_format=torch.channels_last_3d)
        model.up.to(memory_format=torch.channels_last)
    x = x.contiguous(memory_format=torch.channels_last_3d) if last_inputs else x
    assert check_split(model, x, grid=(2, 1)).stays_sharded


def _decode_each(name, sizes, slicing=False, **compile_options):
    """For each call, the error and the number of collectives that really ran."""
    case, results = ZOO[name], []
    vae = case.build()
    vae.use_slicing = slicing
    options = {"compiler": "eager"}
    decode = torch.compile(vae.decode, backend="vae_pp", options=options, **compile_options)
    for size, batch in sizes:
        z = case.latent(*size, batch=batch)
        image = decode(z).sample
        with torch.profiler.profile() as profile:
            decode(z)
        collectives = sum(event.name.startswith("c10d::") for event in profile.events())
        results.append((relative_error(image, vae.decode(z).sample), collectives))
    return results


def _assert_all_split(answers):
    for error, collectives in (result for results in answers for result in results):
        assert error <= TOLERANCE
        assert collectives > 5


@pytest.mark.parametrize("slicing", [pytest.param(False, marks=slow), True])
def test_batches_of_several_sizes_in_one_process(slicing):
    _assert_all_split(on_ranks(2, _decode_each, "tiny", [((6, 5), b) for b in (1, 3, 1)], slicing))


def _thin_model():
    torch.manual_seed(0)
    layers = nn.Conv2d(2, 2, 5, padding=2), nn.GroupNorm(1, 2), nn.Conv2d(2, 2, 5, padding=2)
    return nn.Sequential(*layers, nn.Upsample(None, 2, "bilinear"), nn.Conv2d(2, 2, 3, 2, 1))


@pytest.mark.parametrize("rows", [1, 2, 5, 8, 12])
def test_more_ranks_than_rows(rows):
    check_split(_thin_model().double(), torch.randn(1, 2, rows, 4).double(), grid=(8, 1))


def _thin_error():
    model, x = _thin_model(), torch.randn(1, 2, 5, 4)
    options = {"compiler": "eager", "grid": (8, 1)}
    return relative_error(torch.compile(model, backend="vae_pp", options=options)(x), model(x))


def test_idle_gloo_ranks_do_not_hang():
    assert max(on_ranks(8, _thin_error)) <= TOLERANCE


def _frame_by_frame(dynamic):
    torch.manual_seed(0)
    conv = nn.Conv2d(2, 2, 3, padding=1)

    def decode(z):
        return torch.stack([conv(frame.sin()) for frame in z.unbind(2)], 2)

    compiled = torch.compile(
        decode, backend="vae_pp", dynamic=dynamic, options={"compiler": "eager"}
    )
    counts = []
    for frames, size in ((frames, size) for frames in (1, 2, 3) for size in range(4, 16)):
        z = torch.randn(1, 2, frames, size, 19 - size)
        with torch.profiler.profile() as profile:
            assert relative_error(compiled(z), decode(z)) <= TOLERANCE
        counts.append(sum(event.name.startswith("c10d::") for event in profile.events()))
    return counts


@pytest.mark.parametrize("dynamic", [None, pytest.param(False, marks=exhaustive)])
def test_no_number_of_shapes_runs_unsplit(dynamic):
    """One exchange for the halos of all frames, and then the gather."""
    assert on_ranks(2, _frame_by_frame, dynamic) == [[2] * 36] * 2
