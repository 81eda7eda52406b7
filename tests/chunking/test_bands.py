"""A call that does not fit runs as a script: in bands, with recomputation, or region by region."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import fxvae
from fxvae.chunking.bands import axis
from fxvae.cli.models.presets import PRESETS, cast
from fxvae.frontend.scalars import use_python_scalars
from tests.models.layers import Causal, residual
from tests.ranks import on_ranks
from tests.splitting import check_rule, check_split, ramp, relative_error, run_split, weight
from tests.zoo import ZOO, unwrap

GIB = 2**30


def script_of(plan):
    return plan._partitions[0].script


def summary(plan):
    return next((note for note in plan.notes if note.startswith("Bands")), "")


def attention(x):
    tokens = x.flatten(2).transpose(1, 2)
    scores = (tokens @ tokens.transpose(1, 2)).mul(0.01).softmax(-1)
    return (scores @ tokens).transpose(1, 2).reshape(x.shape)


def seamless(x):
    return F.conv2d(F.pad(x, [1, 1, 1, 1], "circular"), KERNEL)


KERNEL, TALL = weight(16, 16, 3, 3), weight(16, 16, 5, 1)
LAYERS = {
    "dilated": lambda x: F.conv2d(x, KERNEL, padding=2, dilation=2),
    "strided": lambda x: F.conv2d(F.pad(x, [0, 1, 0, 1]), KERNEL, stride=2),
    "unpadded": lambda x: F.conv2d(x, TALL),
    "transposed": lambda x: F.conv_transpose2d(x, KERNEL, stride=2, padding=1, output_padding=1),
    "reflected": lambda x: F.conv2d(F.pad(x, [0, 0, 2, 2], "reflect"), TALL),
    "replicated": lambda x: F.conv2d(F.pad(x, [0, 0, 3, 1], "replicate"), TALL),
    "pooled": lambda x: F.max_pool2d(F.avg_pool2d(x, 2), 3, 1),
    "circular": lambda x: seamless(seamless(x).sin()),
    "rolled": lambda x: x.roll((-2, 1), (2, 3)).sin().roll(3, 2),
    "padded pools": lambda x: F.avg_pool2d(F.max_pool2d(x, 3, 1, 1), 3, 2, 1, True, False),
    "corners": lambda x: F.interpolate(x, scale_factor=2, mode="bicubic", align_corners=True),
    "patches": lambda x: F.fold(F.unfold(x, 3, stride=2).sin(), x.shape[2:], 3, stride=2),
    "nearest": lambda x: F.interpolate(x, scale_factor=3).sin(),
    "bilinear": lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
    "bicubic": lambda x: F.interpolate(x, scale_factor=2, mode="bicubic"),
    "shuffled": lambda x: F.pixel_shuffle(F.pixel_unshuffle(x[:, :, 1:], 2).sin(), 2),
    "spliced": lambda x: torch.cat([x[:, :, :3], x, x[:, :, -1:]], 2)[:, :, 1::2],
    "normalised": lambda x: F.group_norm(x + 100, 4),
    "attended": attention,
}


@pytest.mark.parametrize("name", LAYERS)
def test_each_kind_of_layer_runs_in_bands(name, monkeypatch):
    monkeypatch.setattr(axis, "_THINNEST", 5)
    widen, narrow = weight(16, 1, 3, 3), weight(1, 16, 3, 3)

    def fn(x):
        return F.conv2d(LAYERS[name](F.conv2d(x, widen, padding=1)), narrow, padding=1)

    x = ramp(1, 1, 53, 6)
    plan = check_split(fn, x, grid=1, memory_limit="min", tolerance=1e-9).plan
    assert "along dim -2" in summary(plan)
    assert plan.peak_memory[0] < 0.7 * plan.unsplit_peak_memory


@pytest.mark.parametrize(
    ("grid", "options"),
    [(3, {}), ((2, 2), {"output": "local"}), (2, {"output": "first"}), (3, {"max_ranks": 2})],
    ids=str,
)
def test_each_rank_returns_what_it_would_with_no_limit(grid, options):
    model, x = residual(8).double(), ramp(1, 2, 13, 15)
    free, banded = (
        run_split(model, x, grid=grid, memory_limit=n, **options) for n in (None, "min")
    )
    assert summary(banded.plan)
    torch.testing.assert_close(banded.returned, free.returned, rtol=1e-11, atol=1e-11)


def test_bands_run_on_the_default_compilers_schedule():
    outcome = check_rule(residual(8).double(), ramp(1, 2, 16, 6), grid=2, memory_limit="min")
    assert "recomputed" in summary(outcome.plan)


def test_a_lower_limit_recomputes_more():
    model, x = residual(16, blocks=2).to("meta"), torch.empty(1, 2, 256, 64, device="meta")
    explain = partial(fxvae.explain, model, x, world_size=1, hardware={"launch": 1e-9})
    free = explain()
    limits = int(0.8 * free.peak_memory[0]), free.peak_memory[0] // 3, free.smallest_limit
    plans = [explain(memory_limit=limit) for limit in limits]
    assert all(plan.peak_memory[0] <= limit for plan, limit in zip(plans, limits, strict=True))
    assert free.work == plans[0].work < plans[1].work < plans[2].work
    assert f"{plans[2].work[0] / free.work[0]:.2f}× the work" in summary(plans[2])
    assert explain(memory_limit="min").peak_memory[0] < free.smallest_limit
    assert summary(plans[2]) in str(
        fxvae.diff(model, x, world_size=1, memory_limit=limits[2], hardware={"launch": 1e-9})
    )


def test_more_bands_need_no_more_programs():
    def counts(rows):
        x = torch.empty(1, 2, rows, 8, device="meta")
        plan = fxvae.explain(residual(32).to("meta"), x, world_size=1, memory_limit="min")
        return len(script_of(plan).plans), len(set(map(id, script_of(plan).plans)))

    (few, programs), (many, as_many) = counts(64), counts(512)
    assert many >= 4 * few
    assert as_many <= programs


def test_the_smallest_limit_is_met_by_every_rank():
    """The first rank saves least, as it gets the whole result."""
    widen, narrow, x = weight(32, 2, 3, 3), weight(8, 32, 3, 3), ramp(1, 2, 192, 8)

    def fn(x):
        return F.conv2d(F.silu(F.conv2d(x, widen, padding=1)), narrow, padding=1)

    options = {"grid": (3, 1), "output": "first", "compiler": "eager"}
    with pytest.raises(fxvae.MemoryLimitError) as refusal:
        fxvae.explain(fn, x, world_size=3, memory_limit=1, **options)
    limit = refusal.value.smallest
    assert fxvae.explain(fn, x, world_size=3, **options).smallest_limit == limit
    outcome = run_split(fn, x, memory_limit=limit, **options)
    assert relative_error(outcome.result, fn(x)) < 1e-11
    assert 0.9 * limit < max(outcome.plan.peak_memory) <= limit


def test_noise_and_a_write_to_an_input_happen_once():
    model = residual(8).double()

    def fn(x, total):
        y = model(x + torch.randn_like(x))
        total += y
        return y * torch.rand(())

    x, total = ramp(1, 2, 24, 6), torch.zeros(1, 1, 48, 12, dtype=torch.float64)
    outcome = check_split(fn, x, total, grid=2, memory_limit="min")
    assert summary(outcome.plan)
    assert relative_error(total / total.sum(), outcome.result / outcome.result.sum()) < 1e-11


class Attending(Causal):
    """Each frame first sees all of itself, as in Wan."""

    def frame(self, x, caches):
        return super().frame(x - x.mean((3, 4), keepdim=True), caches)


@torch.no_grad()
def _replay():
    model, z = Attending(8, layers=7), ramp(1, 2, 7, 8, 64, dtype=torch.float32)
    expected = model.decode(z)
    handle = fxvae.parallelize(model, compiler="eager", memory_limit="min")
    torch.testing.assert_close(model.decode(z), expected)
    return summary(handle.explanation)


@torch.no_grad()
def _stream():
    model, z = Causal(8), ramp(1, 2, 6, 32, 32, dtype=torch.float32)
    expected = model.decode(z)
    handle = fxvae.parallelize(model, compiler="eager", memory_limit="min")
    with handle.stream() as stream, fxvae.observe() as seen:
        torch.testing.assert_close(torch.cat(list(map(stream.decode, z.split(2, 2))), 2), expected)
    return summary(seen.explanation)


def test_a_replay_runs_region_by_region():
    assert "regions" in _replay()


@pytest.mark.slow
def test_a_stream_runs_each_chunk_in_bands_on_ranks():
    assert "each chunk in" in on_ranks(2, _stream)[0]


@pytest.mark.exhaustive
def test_a_replay_runs_region_by_region_on_ranks():
    assert "regions" in on_ranks(2, _replay)[0]


def test_a_decoder_that_is_not_causal_rolls_along_time():
    layers = [nn.Conv3d(16, 16, 3, padding=1, padding_mode="replicate") for _ in range(2)]
    model = nn.Sequential(nn.Conv3d(1, 16, 1), *layers, nn.Conv3d(16, 1, 1)).double()
    outcomes = [
        check_split(model, ramp(1, 1, n, 4, 4), grid=1, memory_limit="min") for n in (32, 96)
    ]
    short, long = (x.plan.peak_memory[0] - x.result.nbytes for x in outcomes)
    assert "along dim -3" in summary(outcomes[1].plan)
    assert long <= 1.05 * short


def _load_and_call(path, x):
    return dist.get_rank(), fxvae.load(path)(x)


@torch.no_grad()
@pytest.mark.parametrize("is_clip", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_an_artifact_runs_the_script(tmp_path, is_clip):
    fn, size = (Attending(8, layers=7).decode, (7, 8, 64)) if is_clip else (residual(8), (16, 6))
    x, path = torch.randn(1, 2, *size), tmp_path / "artifact"
    assert summary(fxvae.explain(fn, x, world_size=2, memory_limit="min"))
    fxvae.export(fn, [x], path, world_size=2, memory_limit="min", compiler="eager")
    for _, result in on_ranks(2, _load_and_call, path, x):
        torch.testing.assert_close(result, fn(x))


@pytest.mark.parametrize(
    ("preset", "method", "shape", "limit", "work"),
    [
        pytest.param("flux", "decode", (1, 16, 512, 512), 3, 2.2, marks=pytest.mark.slow),
        *(
            pytest.param(*job, marks=pytest.mark.exhaustive)
            for job in [
                ("flux", "decode", (1, 16, 512, 512), 1.7, 4),
                ("flux", "encode", (1, 3, 4096, 4096), 1.7, 4),
                ("wan2.1", "decode", (1, 16, 21, 90, 160), 1.6, 1.6),
                ("wan2.2", "decode", (1, 48, 21, 45, 80), 2.5, 1.6),
                ("hunyuan-video", "decode", (1, 16, 5, 90, 160), 4, 6),
            ]
        ),
    ],
)
def test_large_jobs_meet_the_limits_of_lossy_tiles(preset, method, shape, limit, work):
    fn = getattr(cast(PRESETS[preset].empty(), torch.bfloat16), method)
    x = torch.empty(shape, dtype=torch.bfloat16, device="meta")
    plan = fxvae.explain(fn, x, world_size=1, memory_limit=int(limit * GIB))
    assert plan.peak_memory[0] + plan.prepared_weights[0] <= limit * GIB
    assert plan.work_share <= work


@pytest.mark.exhaustive
@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize(
    ("name", "method"),
    [
        (name, method)
        for name, case in ZOO.items()
        for method in ["decode", *["encode"] * case.has_encoder]
        if case.available
    ],
)
def test_the_zoo_is_exact_at_the_lowest_limit(name, method, ranks):
    case = ZOO[name]
    size = case.fixed_size or ((10, 8) if name == "allegro" else (13, 11))
    x = case.latent(*size) if method == "decode" else case.sample(*size)
    x = x + torch.linspace(-1, 1, x.shape[-2])[:, None]
    kwargs, vae = case.decode_kwargs(x) if method == "decode" else {}, case.build()
    with torch.no_grad(), torch.random.fork_rng():
        expected = unwrap(getattr(case.build(), method)(x, **kwargs))
    use_python_scalars(vae)
    fn = partial(getattr(vae, method), **kwargs)
    outcome = run_split(fn, x, grid=ranks, on_unsupported="gather", memory_limit="min")
    assert relative_error(unwrap(outcome.result), expected) <= 1e-4
