"""Local attention is a halo, however the model states it."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import fxvae
from fxvae.chunking.bands import axis
from fxvae.driver.plan import lower_rank
from fxvae.geometry import query_tiles
from fxvae.ir.metadata import info_of
from fxvae.ir.types import TensorType
from fxvae.lower import library_attention
from fxvae.support.trees import leaves
from tests.models.neighbourhoods import comfy_na3d, natten
from tests.splitting import check_rule, check_split, ramp, weight
from tests.zoo import ZOO

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


def near(grid, kernel, is_causal=False):
    """A mask function for windows that shift inward. If causal, they are so along the first dim."""

    def sees(batch, head, query, key):
        seen = True
        for dim, (size, width) in enumerate(zip(grid, kernel, strict=True)):
            step = math.prod(grid[dim + 1 :])
            own, other = query // step % size, key // step % size
            is_past = is_causal and dim == 0
            first = own - width + 1 if is_past else (own - width // 2).clamp(0, size - width)
            seen = (other >= first) & (other < first + width) & seen
        return seen

    return sees


def on_tokens(attend):
    """Make a layer for ``[batch, channels, *grid]`` of one that takes two heads of tokens."""

    def layer(x, kernel, is_causal=False):
        grid, pixels = x.shape[2:], x.movedim(1, -1)
        q, k, v = (
            each.reshape(len(x), math.prod(grid), 2, -1).transpose(1, 2)
            for each in (pixels, pixels.sin(), pixels.cos())
        )
        mixed = attend(q, k, v, near(grid, kernel, is_causal), math.prod(grid))
        return mixed.transpose(1, 2).reshape(pixels.shape).movedim(-1, 1)

    return layer


@on_tokens
def dense(q, k, v, sees, tokens):
    token = torch.arange(tokens, device=q.device)
    return F.scaled_dot_product_attention(q, k, v, sees(0, 0, token[:, None], token))


@on_tokens
def flex(q, k, v, sees, tokens):
    mask = create_block_mask(sees, None, None, tokens, tokens, q.device)
    return flex_attention(q, k, v, block_mask=mask)


def heads_last(x):
    pixels = x.movedim(1, -1).unflatten(-1, (2, -1))
    return pixels, pixels.sin(), pixels.cos()


def comfy(x, kernel, is_causal=False):
    mixed = comfy_na3d(*heads_last(x), kernel, [is_causal, False, False], None)
    return mixed.flatten(-2).movedim(-1, 1)


def largest_tensor(planned, rank=0):
    nodes = lower_rank(planned, rank).graph.nodes
    return max(x.numel for node in nodes for x in leaves(info_of(node).type, TensorType))


@pytest.mark.parametrize("layer", [dense, flex, comfy])
def test_a_rank_fetches_only_the_keys_that_it_sees(layer):
    x = ramp(1, 4, 3, 12, 5)
    outcome = check_rule(lambda x: layer(x + 1, (3, 5, 3)), x, grid=(3, 1))
    (node,) = outcome.nodes("attention")
    assert (node["rewrite"], outcome.exchanges) == ("halo exchange", 1)
    row_of_keys_and_values = 2 * x[:, :, :, 0].nbytes
    assert node["bytes_received"] == [n * row_of_keys_and_values for n in (2, 4, 2)]
    assert outcome.plan.work_share == pytest.approx(1)


@pytest.mark.parametrize("grid", [(1, 1), (2, 3), (7, 1)])
@pytest.mark.parametrize("room", [2**20, 1], ids=["in one call", "in parts"])
def test_windows_may_be_wider_than_a_shard(grid, room, monkeypatch):
    monkeypatch.setattr(query_tiles, "_LEAST_ROOM", room)
    check_rule(lambda x: dense(x, (5, 4)), ramp(2, 4, 6, 23), grid=grid)


@pytest.mark.parametrize(
    ("shape", "settings", "on_hopper"),
    [
        ((40,), ([5], [1], [3], [True]), False),
        ((9, 14), ([4, 3], [2, 1], [1, 2], [False, False]), False),
        ((3, 8, 9), ([2, 3, 4], [1, 1, 4], [1, 2, 1], [True, False, False]), True),
    ],
)
def test_natten(shape, settings, on_hopper):
    def fn(x):
        q, k, v = heads_last(x)
        return natten(q, k[..., :1, :], v[..., :1, :1], *settings, on_hopper)

    options = {"grid": 3, "split_dims": (-1,)} if len(shape) == 1 else {"grid": (2, 2)}
    outcome = check_rule(fn, ramp(2, 4, *shape), **options)
    assert [node["rewrite"] for node in outcome.nodes("attention")] == ["halo exchange"]


@pytest.mark.parametrize(
    ("layer", "op"),
    [
        (lambda x: comfy(x, (2, 4, 3), is_causal=True), "comfy_kitchen.na3d"),
        (
            lambda x: natten(*heads_last(x), [1, 3, 3], [1] * 3, [1, 2, 1], [False] * 3),
            "na3d_forward",
        ),
        (lambda x: natten(*heads_last(x), [3] * 3, [1] * 3, [1] * 3, [False] * 3, True), "hopper"),
    ],
    ids=["comfy-kitchen", "NATTEN", "NATTEN on Hopper"],
)
def test_on_a_gpu_each_rank_calls_the_librarys_kernel(layer, op, monkeypatch):
    monkeypatch.setattr(library_attention, "_DEVICES", ["cpu"])
    (planned,) = check_rule(layer, ramp(1, 4, 3, 18, 8), grid=(3, 2)).partitions
    for rank in range(6):
        assert op in str(lower_rank(planned, rank).graph)


def test_a_cut_inside_a_stride_leaves_the_librarys_kernel_out(monkeypatch):
    monkeypatch.setattr(library_attention, "_DEVICES", ["cpu"])
    x, settings = ramp(1, 4, 20, 3), ([7, 3], [4, 1], [1, 1], [False, False])
    (planned,) = check_rule(lambda x: natten(*heads_last(x), *settings), x, grid=(3, 1)).partitions
    assert "natten" not in str(lower_rank(planned, 1).graph)


@pytest.mark.slow
@torch.no_grad()
def test_compiled_kernels_and_an_artifact(tmp_path):
    def fn(x):
        return flex(x, (3, 5))

    x = ramp(1, 4, 20, 18, dtype=torch.float32)
    expected = dense(x, (3, 5))
    torch.testing.assert_close(torch.compile(fn, backend="vae_pp")(x), expected)
    fxvae.export(fn, [x], tmp_path / "artifact", world_size=1, compiler="eager")
    torch.testing.assert_close(fxvae.load(tmp_path / "artifact")(x), expected)


def test_a_band_may_run_across_the_rows_of_a_picture():
    def fn(x):
        tokens = x.flatten(2).mT
        band = torch.ones(60, 60, dtype=torch.bool).tril(1).triu(-2)
        return F.scaled_dot_product_attention(tokens, tokens.sin(), tokens.cos(), band)

    assert check_rule(fn, ramp(2, 3, 5, 12), grid=(2, 2)).plan.rewrites["halo exchange"] == 1


@pytest.mark.parametrize("layer", [dense, flex])
def test_no_rank_makes_a_mask_of_tokens_squared(layer):
    x = torch.empty(1, 16, 9, 64, 64, device="meta")
    plan = fxvae.explain(lambda x: layer(x, (3, 7, 7)), x, world_size=4)
    assert plan.work_share == pytest.approx(1)
    assert largest_tensor(plan._partitions[0]) <= 2 * x.numel()


def test_flex_attention_that_modifies_scores_is_gathered():
    @on_tokens
    def biased(q, k, v, sees, tokens):
        mask = create_block_mask(sees, None, None, tokens, tokens, "cpu")
        return flex_attention(q, k, v, lambda score, b, h, i, j: score + (i - j) / 9, mask)

    x = ramp(1, 4, 5, 4)
    outcome = check_split(lambda x: biased(x, (3, 3)), x, grid=2, on_unsupported="gather")
    assert outcome.plan.rewrites["fallback"] == 1


def test_flex_attention_may_look_up_positions():
    def fn(x):
        tokens, row = x.flatten(2).mT[:, None], torch.arange(24) // 4

        def sees(batch, head, query, key):
            return (row[query] - row[key]).abs() <= 1

        mask = create_block_mask(sees, None, None, 24, 24, "cpu")
        return flex_attention(tokens, tokens.sin(), tokens.cos(), block_mask=mask)

    assert check_split(fn, ramp(1, 4, 6, 4), grid=(2, 1)).plan.rewrites["halo exchange"] == 1


def test_results_that_come_to_one_tensor_keep_memory_of_their_own():
    def fn(x):
        tokens, band = x.flatten(2).mT, torch.ones(12, 12, dtype=torch.bool).tril(1).triu(-1)
        y, again = (F.scaled_dot_product_attention(tokens, tokens, tokens, band) for _ in "12")
        return y, again, y.clone().view(3, 4, 2)

    results = check_split(fn, ramp(1, 2, 3, 4), grid=1).result
    assert len({each.untyped_storage().data_ptr() for each in results}) == 3


def test_gradients():
    x = ramp(2, 4, 7, 9).requires_grad_()
    seed = torch.randn_like(x)
    (expected,) = torch.autograd.grad(dense(x, (3, 5)), x, seed)
    split = fxvae.simulate(lambda x: dense(x, (3, 5)), x, world_size=4, on_unsupported="error")
    torch.testing.assert_close(torch.autograd.grad(split, x, seed)[0], expected)


def in_runs(pixels, up, down):
    """An MLP on 50 tokens at a time."""
    flat = pixels.flatten(1, -2)
    out = torch.empty_like(flat)
    for start in range(0, flat.shape[1], 50):
        gate, hidden = F.linear(flat[:, start : start + 50], up).chunk(2, -1)
        out[:, start : start + 50] = F.linear(F.silu(gate) * hidden, down)
    return out.view(pixels.shape)


def test_it_runs_in_bands_beside_a_loop_over_tokens(monkeypatch):
    monkeypatch.setattr(axis, "_THINNEST", 6)
    up, down = weight(16, 4), weight(4, 8)

    def fn(x):
        pixels = dense(x, (3, 3, 3)).movedim(1, -1)
        return dense(in_runs(pixels, up, down).movedim(-1, 1), (1, 3, 3)).sum(1, keepdim=True)

    x = ramp(1, 4, 4, 24, 6)
    whole = check_rule(fn, x, grid=2, memory_limit=None)
    assert len(whole.nodes("linear")) == 4
    banded = check_rule(fn, x, grid=2, memory_limit="min")
    assert max(banded.plan.peak_memory) <= 0.6 * max(whole.plan.peak_memory)


@pytest.mark.parametrize("change", ["a weight", "the tokens", "a sum over the run"])
def test_a_loop_whose_passes_differ_stays(change):
    weights = weight(4, 4), weight(4, 4)

    def fn(x):
        flat, parts = x.movedim(1, -1).flatten(1, 2), []
        for number, start in enumerate((0, 0 if change == "the tokens" else 12)):
            run = F.linear(flat[:, start : start + 12], weights[number * (change == "a weight")])
            parts.append(run + run.sum(1, keepdim=True) if change == "a sum over the run" else run)
        return torch.cat(parts, 1)

    check_rule(fn, ramp(1, 4, 4, 6), grid=2)


class Decoder(nn.Module):
    def __init__(self, layer, is_causal=True):
        super().__init__()
        self.mix, self.layer, self.is_causal = nn.Conv3d(4, 4, 1).double(), layer, is_causal

    def decode(self, z):
        return self.layer(self.mix(z), (3, 3, 3), self.is_causal)


@pytest.mark.parametrize("layer", [dense, pytest.param(flex, marks=pytest.mark.exhaustive), comfy])
@torch.no_grad()
def test_the_state_of_a_stream_is_one_window(layer):
    model, z = Decoder(layer), ramp(1, 4, 11, 4, 5)
    expected = model.decode(z)
    handle = fxvae.parallelize(model, compiler="eager")
    with handle.stream() as stream:
        pieces = [stream.decode(piece) for piece in z[:, :, :10].split([1, 3, 6], 2)]
        with fxvae.observe() as seen:
            pieces.append(stream.decode(z[:, :, 10:]))
    torch.testing.assert_close(torch.cat(pieces, 2), expected)
    program = seen.explanation._partitions[0].captured
    state = sum(info_of(program.inputs[place]).type.numel for place in program.donated)
    assert state == 2 * z[:, :, :2].numel()


@torch.no_grad()
def test_a_stream_refuses_a_window_that_sees_later_frames():
    handle = fxvae.parallelize(Decoder(comfy, is_causal=False), compiler="eager")
    with pytest.raises(fxvae.InputError, match="reads later frames"), handle.stream() as stream:
        stream.decode(ramp(1, 4, 3, 4, 5))


@pytest.mark.exhaustive
@torch.no_grad()
def test_a_worker_runs_its_own_part():
    model, z = Decoder(flex, is_causal=False), ramp(1, 4, 3, 8, 5)
    expected = model.decode(z)
    handle = fxvae.parallelize(
        model, devices=["cpu"] * 2, compiler="eager", on_unsupported="error", max_ranks=2
    )
    try:
        with fxvae.observe() as seen:
            torch.testing.assert_close(model.decode(z), expected)
    finally:
        handle.remove()
    assert seen.explanation.rewrites["halo exchange"] == 1


@pytest.mark.exhaustive
@pytest.mark.parametrize("grid", [2, 3, (2, 2)])
def test_ltx2s_diffusion_decoder(grid):
    case = ZOO["ltx2_diffusion"]
    vae, z = case.build(), case.latent(12, 8)
    outcome = check_split(lambda z: vae.decode(z).sample, z, grid=grid, tolerance=1e-5)
    assert outcome.plan.rewrites["halo exchange"] == outcome.exchanges == 3
    assert outcome.plan.work_share <= 1.05
