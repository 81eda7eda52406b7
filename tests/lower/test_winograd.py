"""The option ``convolution``: which layers get a form, and that shards stay right in it."""

import copy
import gc
from itertools import cycle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxvae
from fxvae.cost.winograd import is_measured_cpu
from fxvae.cost.work import node_work
from fxvae.driver.compile import graph_for_target
from fxvae.driver.plan import lower_rank
from fxvae.ir.builder import GraphBuilder
from fxvae.ir.types import TensorType
from fxvae.ir.winograd import CONVOLUTION, WEIGHTS, Layer, layer_of
from fxvae.lower import winograd_formula
from fxvae.targets import weight_cache
from fxvae.targets.schedule import schedule_on
from fxvae.targets.schedule.winograd import convolve
from tests.measuring import peak_bytes
from tests.models.layers import Causal
from tests.ranks import on_ranks
from tests.splitting import GRIDS, check_split, ramp, relative_error, run_split, weight
from tests.zoo import ZOO

measured_cpu = pytest.mark.skipif(not is_measured_cpu(), reason="auto stays direct on this CPU")


class Block(nn.Module):
    """A residual block and an upsampling, just wide enough for auto."""

    def __init__(self, width=96):
        super().__init__()
        self.first, self.last = nn.Conv2d(2, width, 1), nn.Conv2d(width, 1, 1)
        self.a, self.b, self.up = (nn.Conv2d(width, width, 3, padding=1) for _ in range(3))

    def forward(self, z):
        x = self.first(z)
        x = x + self.b(F.silu(self.a(F.silu(x))))
        return self.last(self.up(F.interpolate(x, scale_factor=2)))


def latent(rows, columns):
    return ramp(1, 2, rows, columns, dtype=torch.float32)


def forms(fn, *args, **options):
    return fxvae.explain(fn, *args, world_size=2, **{"compiler": "inductor", **options}).winograd


def work_of(planned, rank):
    return sum(map(node_work, lower_rank(planned, rank).graph.nodes))


LAYERS = {
    "rows": ((2, 3, 13, 9), (3, 3), 1, "F(4×1, 3×3)"),
    "no padding": ((1, 3, 11, 9), (3, 3), 0, "F(4×1, 3×3)"),
    "wide padding": ((1, 3, 7, 9), (3, 5), (3, 2), "F(4×1, 3×5)"),
    "columns": ((1, 3, 7, 9), (1, 3), (0, 1), "F(4, 3)"),
    "time": ((1, 3, 9, 6, 7), (3, 1, 1), (1, 0, 0), "F(4, 3)"),
    "time and rows": ((1, 3, 7, 9, 7), (3, 3, 3), (0, 1, 1), "F(4×4×1, 3×3×3)"),
    "two frames": ((1, 3, 4, 9, 7), (3, 3, 3), (0, 1, 1), "F(2×4×1, 3×3×3)"),
    "one frame": ((1, 3, 3, 9, 7), (3, 3, 3), (0, 1, 1), "F(1×4×1, 3×3×3)"),
}


@pytest.mark.parametrize("hide", [False, True])
@pytest.mark.parametrize(("name", "grid"), list(zip(LAYERS, cycle(GRIDS))))
def test_the_formula_is_exact_in_strips_on_any_shard(name, grid, hide, monkeypatch):
    monkeypatch.setattr(winograd_formula, "_STRIP_BYTES", 256)
    shape, taps, padding, form = LAYERS[name]
    kernel, bias = weight(4, 3, *taps), weight(4)
    conv = F.conv2d if len(taps) == 2 else F.conv3d
    options = {"grid": grid, "convolution": "winograd", "hide_exchanges": hide}
    outcome = check_split(lambda x: conv(x, kernel, bias, 1, padding), ramp(*shape), **options)
    assert outcome.plan.winograd == {form: 1}


@pytest.mark.parametrize("name", ["wide padding", "columns", "time and rows"])
def test_the_formula_is_finite_just_where_a_direct_convolution_is(name, monkeypatch):
    monkeypatch.setattr(winograd_formula, "_STRIP_BYTES", 256)
    shape, taps, padding, _ = LAYERS[name]
    kernel = weight(4, 3, *taps, dtype=torch.float32).div_(8)
    conv = F.conv2d if len(taps) == 2 else F.conv3d
    x = ramp(*shape, dtype=torch.float32)
    x[0, 0, ..., 0, 0], x[0, 1, -1, ..., -1], x[0, 2, *[3] * len(taps)] = torch.nan, torch.inf, 3e38
    options = {"grid": (2, 1), "convolution": "winograd"}
    outcome = run_split(lambda x: conv(x, kernel, None, 1, padding), x, **options)
    expected = conv(x.double(), kernel.double(), None, 1, padding)
    assert outcome.plan.winograd
    assert torch.equal(outcome.result.isfinite(), is_finite := expected.isfinite())
    assert relative_error(outcome.result[is_finite], expected[is_finite]) < 1e-5


@measured_cpu
@torch.no_grad()
def test_by_default_a_nan_stays_out_of_earlier_frames_and_an_infinity_keeps_its_sign():
    conv, z = nn.Conv3d(64, 64, 3, padding=(0, 1, 1)), torch.randn(1, 64, 8, 12, 8)
    z[0, 0, 6, 6, 6], z[0, 5, 2, 5, 1] = torch.nan, torch.inf

    def causal(z):
        return conv(F.pad(z, (0, 0, 0, 0, 2, 0)))

    assert check_split(causal, z, grid=(2, 1), tolerance=1e-4, compiler="auto").plan.winograd


@pytest.mark.parametrize("taps", [(3,), (1, 3), (3, 1), (3, 1, 1)], ids=str)
@pytest.mark.parametrize("is_prepared", [True, False])
def test_the_kernel_on_other_dims_and_on_weights_that_vary(taps, is_prepared):
    conv, kernel = getattr(F, f"conv{len(taps)}d"), weight(20, 3, *taps, dtype=torch.float32)
    x = ramp(2, 3, *(9, 8, 7)[: len(taps)], dtype=torch.float32)
    options = {"grid": 2, "tolerance": 1e-4, "compiler": "inductor", "convolution": "winograd"}
    outcome = check_split(
        lambda x: conv(x, kernel if is_prepared else kernel * x.max()), x, **options
    )
    assert outcome.plan.winograd


@pytest.mark.parametrize(
    ("compiler", "shapes", "share"),
    [
        ("eager", "generic", 0.9),
        ("inductor", "generic", 0.6),
        pytest.param("inductor", "static", 0.6, marks=pytest.mark.slow),
    ],
)
def test_each_rank_multiplies_less(compiler, shapes, share):
    options = {"convolution": "winograd", "compiler": compiler, "shapes": shapes}
    outcome = check_split(Block(16), latent(47, 36), grid=(2, 1), tolerance=1e-5, **options)
    for rank in range(2):
        assert work_of(*outcome.partitions, rank) < share * outcome.plan.work[rank]


@measured_cpu
def test_auto_chooses_alike_on_all_ranks_and_at_all_sizes():
    model, chosen = Block(), set()
    for size, grid in ((2, 2), (2, 1)), ((5, 3), (3, 1)), ((23, 18), (2, 2)):
        outcome = check_split(model, latent(*size), grid=grid, tolerance=1e-5, compiler="inductor")
        (planned,) = outcome.partitions
        for rank in filter(outcome.plan.work.__getitem__, range(outcome.plan.world_size)):
            nodes = lower_rank(planned, rank).graph.find_nodes(
                op="call_function", target=CONVOLUTION
            )
            chosen |= {str(layer_of(node)) for node in nodes}
        assert outcome.plan.winograd == {"F(6×6, 3×3)": 2, "F(4×4, 2×2)": 1}
    assert chosen == set(outcome.plan.winograd)


@measured_cpu
def test_reports_show_the_choice(tmp_path):
    model, z = Block(), latent(8, 8)
    plan = fxvae.explain(model, z, world_size=2, compiler="inductor")
    assert "2 as Winograd F(6×6, 3×3), 1 as Winograd F(4×4, 2×2), 2 direct" in str(plan)
    assert "Winograd F(4×4, 2×2)" in plan.table()
    assert plan.prepared_weights[0] >= 4 * 2 * model.a.weight.nbytes
    assert "Winograd F(6×6, 3×3)" in str(fxvae.diff(model, z, world_size=2, compiler="inductor"))
    assert forms(model.to("meta"), z.to("meta"), compiler="auto", hardware="cpu") == plan.winograd


@pytest.mark.parametrize(
    "options",
    [
        {"convolution": "direct"},
        {"optimize": False},
        {"optimize": False, "convolution": "winograd"},
        {"weight_cache": "off"},
        {"compiler": "eager"},
    ],
    ids=str,
)
def test_options_that_keep_convolutions_direct(options):
    assert not forms(Block(), latent(8, 8), **options)


def test_auto_stays_direct_where_nothing_was_measured_to_gain():
    z, model = latent(8, 8), Block()
    assert not forms(Block(16), z)
    assert not forms(copy.deepcopy(model).bfloat16(), z.bfloat16())
    assert not forms(copy.deepcopy(model).to("meta"), z.to("meta"))
    narrow = nn.Parameter(model.a.weight.half())
    assert not forms(lambda z: F.conv2d(model.first(z), narrow.float()), z)
    assert not forms(lambda z: F.conv2d(model.first(z), model.a.weight * z.mean()), z)


@pytest.mark.parametrize("settings", [{"stride": 2}, {"dilation": 2}, {"groups": 2}], ids=str)
def test_other_convolutions_have_no_form(settings):
    assert not forms(nn.Conv2d(2, 2, 3, **settings), latent(8, 8), convolution="winograd")


def test_training_stays_direct():
    model, z = Block(4), latent(8, 8)
    asked, direct = (
        fxvae.simulate(model, z, world_size=2, convolution=each) for each in ("winograd", "direct")
    )
    assert asked.requires_grad
    assert torch.equal(asked, direct)


@pytest.mark.parametrize("compiler", ["eager", "inductor"])
def test_changed_weights_are_transformed_anew(compiler):
    model, z = Block(16), latent(8, 8)
    options = {"compiler": compiler, "convolution": "winograd"}
    decode = torch.compile(model, backend="vae_pp", options=options)
    with torch.no_grad():
        assert torch.equal(decode(z), decode(z))
        model.a.weight.data.neg_()
        assert relative_error(decode(z), model(z)) < 1e-5


@pytest.mark.parametrize("compiler", ["eager", "inductor"])
def test_the_lowest_memory_limit_holds_with_forms(compiler):
    on_ranks(1, meet_the_lowest_limit, compiler, fresh=True)


def meet_the_lowest_limit(compiler):
    model, z = Block(16), latent(256, 256)
    options = {"compiler": compiler, "convolution": "winograd"}
    with pytest.raises(fxvae.MemoryLimitError) as refusal:
        fxvae.explain(model, z, world_size=1, memory_limit=1, **options)
    limit = refusal.value.smallest
    assert limit < 0.7 * fxvae.explain(model, z, world_size=1, **options).peak_memory[0]
    decode = torch.compile(model, backend="vae_pp", options=options | {"memory_limit": limit})
    with torch.no_grad(), fxvae.observe() as seen:
        assert relative_error(decode(z), model(z)) < 1e-5
        # Python allocates tables when it first watches a function, and this one is long.
        assert min(peak_bytes(lambda: decode(z))[0] for _ in range(2)) <= limit
    assert seen.explanation.winograd


@measured_cpu
def test_auto_gives_up_its_forms_before_a_memory_limit():
    def smallest(**options):
        with pytest.raises(fxvae.MemoryLimitError) as refusal:
            forms(model, z, memory_limit=1, **options)
        return refusal.value.smallest

    model, z = Block(), latent(512, 256)
    assert smallest() == smallest(convolution="direct")
    assert not forms(model, z, memory_limit=smallest())
    limit = int(0.8 * fxvae.explain(model, z, world_size=2, compiler="inductor").peak_memory[0])
    plan = fxvae.explain(model, z, world_size=2, compiler="inductor", memory_limit=limit)
    assert plan.winograd
    assert 0 < plan.prepared_weights[0] <= limit - plan.peak_memory[0]


@measured_cpu
@torch.no_grad()
def test_a_size_with_no_room_for_forms_frees_those_of_other_sizes():
    def transformed():
        made = filter(None, (entry.made for entry in weight_cache._entries.values()))
        return sum(each.by is WEIGHTS for each in made)

    decode = torch.compile(Block(), backend="vae_pp", options={"memory_limit": "10MiB"})
    gc.collect()
    others = transformed()
    decode(latent(4, 4))
    assert transformed() == others + 3
    with fxvae.observe() as seen:
        decode(latent(64, 64))
    assert seen.explanation.prepared_weights[0]
    assert transformed() <= others


@pytest.mark.parametrize("compiler", ["eager", "inductor"])
def test_frames_with_caches(compiler):
    z = ramp(1, 2, 4, 9, 7, dtype=torch.float32)
    options = {"compiler": compiler, "convolution": "winograd"}
    assert check_split(Causal(8).decode, z, grid=(2, 1), tolerance=1e-5, **options).plan.winograd


def test_a_residual_that_is_read_again_is_not_overwritten():
    conv = nn.Conv2d(2, 2, 3, padding=1)

    def fn(z):
        x = z.sin()
        y = x + conv(x.cos())
        return y + conv(y) + x, z + conv(x)

    z, options = latent(9, 7), {"compiler": "inductor", "convolution": "winograd"}
    for ranks in (1, 2):
        check_split(fn, z, grid=ranks, tolerance=1e-5, **options)


@measured_cpu
@pytest.mark.parametrize("ranks", [1, 2])
def test_the_kernel_takes_the_moments_of_a_group_norm_also_after_an_upsampling(ranks):
    block, norm = Block(), nn.GroupNorm(8, 96)

    def fn(z):
        x = block.first(z)
        x = norm((x + block.a(x.sin())) / 1.0)
        return norm(block.up(F.interpolate(x, scale_factor=2)))

    z = ramp(2, 2, 9, 7, dtype=torch.float32)
    (planned,) = check_split(fn, z, grid=ranks, tolerance=5e-5, compiler="inductor").partitions
    module, _ = graph_for_target(planned, 0)
    steps = schedule_on(module, torch.device("cpu")).steps
    found = [
        (step.args[0].products, len(step.args[-1])) for step in steps if step.action is convolve
    ]
    assert found == [(64, 2), (81, 2)]


def test_an_artifact_holds_the_formula(tmp_path):
    model, z = Block(4), latent(9, 7)
    fxvae.export(model, [z], tmp_path / "forms", world_size=1, convolution="winograd")
    fxvae.export(model, [z], tmp_path / "direct", world_size=1)
    with torch.no_grad():
        with_forms, direct = (fxvae.load(tmp_path / name)(z) for name in ("forms", "direct"))
        assert relative_error(with_forms, model(z)) < 1e-5
    assert not torch.equal(with_forms, direct)


@pytest.mark.parametrize("name", ["sd", "wan21"])
@pytest.mark.parametrize("compiler", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_whole_decoder(name, compiler):
    case = ZOO[name]
    vae, z = case.build(), case.latent(7, 6)
    options = {"compiler": compiler, "convolution": "winograd"}
    outcome = run_split(lambda z: case.decode(vae, z), z, grid=(2, 1), **options)
    with torch.no_grad():
        assert relative_error(outcome.result, case.decode(vae, z)) < 1e-4
    assert sum(outcome.plan.winograd.values()) > 10


@pytest.mark.parametrize(
    ("dtype", "largest", "gain"),
    [
        (torch.bfloat16, 1, 1),
        (torch.bfloat16, 1e9, 1e3),
        (torch.bfloat16, 1e-9, 1e-6),
        (torch.float16, 65000, 1 / 50),
    ],
    ids=str,
)
def test_products_in_float16_neither_overflow_nor_vanish(dtype, largest, gain):
    x, kernel = F.silu(torch.randn(1, 32, 16, 12)), gain * torch.randn(8, 32, 3, 3) / 17
    x, kernel = (x / x.max() * largest).to(dtype), kernel.to(dtype)
    kernel[0] = 0
    builder = GraphBuilder()
    given = builder.input("x", TensorType.of(x)), builder.input("w", TensorType.of(kernel))
    layer = Layer(TensorType.of(x), 8, (3, 3), (1, 1), (1, 1), False, (4, 1))
    module = builder.finish([winograd_formula.Formula(layer, torch.float16)(*given, None)])
    truth = F.conv2d(x.double(), kernel.double(), padding=1)
    error, rounding = ((y - truth).norm() for y in (*module(x, kernel), truth.to(dtype)))
    assert error < (1.2 if dtype == torch.bfloat16 else 5) * rounding
