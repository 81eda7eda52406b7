"""Tensors that stay sharded between graphs and between calls."""

import contextvars
import copy
import io
import logging
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import fxvae
from fxvae.capture.sharded import is_sharded
from tests.ranks import on_ranks
from tests.splitting import check_split, ramp, weight

LOG, SETTING = logging.getLogger(__name__), contextvars.ContextVar("setting", default=0)
ASIDES = {
    "nothing": lambda: 0,
    "a log line": lambda: LOG.debug("hi"),
    "a variable": lambda: SETTING.get(),
}


def split(function, **options):
    options = {"compiler": "eager", "state": "sharded", "timeout": 20, **options}
    return torch.compile(function, backend="vae_pp", options=options)


class Frames(nn.Module):
    """Takes one frame at a time, and keeps each layer's last input in a list of the caller's."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Conv3d(8, 8, (2, 3, 3), padding=(0, 1, 1)) for _ in range(3))
        self.head, self.fails = nn.Conv3d(8, 3, 1), False

    def decode(self, x, past):
        for i, layer in enumerate(self.layers):
            before, past[i] = x if past[i] is None else past[i], x
            x = layer(torch.cat([before, x], 2))
        return self.head(x)

    def whole(self, clip):
        past = [None] * 3
        return torch.cat([Frames.decode(self, x, past) for x in clip.split(1, 2)], 2)


def frame_by_frame(output):
    model, clip = Frames(), torch.randn(1, 8, 5, 24, 16)
    expected, run, past, rank = (
        model.whole(clip),
        split(model.decode, output=output),
        [None] * 3,
        dist.get_rank(),
    )
    with fxvae.observe() as seen:
        frames = [run(x, past) for x in clip.split(1, 2)]
    own = {"all": expected, "first": expected[: not rank], "local": expected.chunk(2, 3)[rank]}
    assert {type(x) for x in frames} == {torch.Tensor}
    torch.testing.assert_close(torch.cat(frames, 2), own[output])
    assert past[2].shape == (1, 8, 1, 24, 16)
    assert past[2].shards.local.shape == (1, 8, 1, 12 + 1, 16)
    assert len({id(each) for each in seen.explanation._partitions[2:]}) == 1
    whole = fxvae.explain(model.whole, clip, world_size=2, output=output)
    assert max(seen.explanation.bytes_received) <= 1.3 * max(whole.bytes_received)


def frames_under_each_output():
    for output in ("all", "first", "local"):
        torch.compiler.reset()
        frame_by_frame(output)


def test_state_between_calls_keeps_its_shards_and_halos():
    on_ranks(2, frames_under_each_output)


class Layer(nn.Conv2d):
    def forward(self, x):
        y = super().forward(x).relu()
        self.aside()
        return y


def network(aside):
    torch.manual_seed(0)
    layers = nn.Sequential(*[Layer(8, 8, 3, padding=1) for _ in range(6)], nn.Conv2d(8, 1, 1))
    for layer in layers:
        layer.aside = ASIDES[aside]
    return layers


def a_break_in_every_layer():
    z, moved = torch.randn(1, 8, 32, 32, generator=torch.Generator().manual_seed(0)), {}
    for aside in ASIDES:
        torch.compiler.reset()
        model = network(aside)
        with warnings.catch_warnings(action="error"), fxvae.observe() as seen:
            torch.testing.assert_close(split(lambda z: model(z))(z), model(z))  # noqa: B023
        assert seen.explanation.work == (fxvae.explain(network("nothing"), z, world_size=2).work)
        moved[aside] = max(seen.explanation.bytes_received)
    assert max(moved.values()) <= 1.1 * moved["nothing"]

    expected = model(z)
    for output, own in (("all", expected), ("first", expected[: not dist.get_rank()])):
        with fxvae.parallelize(
            model, methods="forward", state="sharded", output=output, compiler="eager"
        ):
            actual = model(z)
        assert type(actual) is torch.Tensor
        torch.testing.assert_close(actual, own)


def test_a_graph_break_in_every_layer_costs_no_gather():
    on_ranks(2, a_break_in_every_layer)


def test_explain_counts_what_the_sharded_state_saves():
    z = torch.randn(1, 8, 32, 32)
    plans = [
        fxvae.explain(network(aside), z, world_size=2, state=state)
        for aside, state in (
            ("nothing", "whole"),
            ("a log line", "sharded"),
            ("a log line", "whole"),
        )
    ]
    unbroken, sharded, whole = (max(plan.bytes_received) for plan in plans)
    assert sharded <= 1.1 * unbroken < whole / 4
    assert plans[1].sharded_state == (8 * 16 * 32 * 4,) * 2
    assert not plans[1].warnings


def stored(function, x):
    """Return what ``function`` gives, as a tensor that the compiled function has only stored."""
    box = []
    split(lambda x: box.append(function(x)))(x)
    assert is_sharded(box[0])
    return box[0]


def eager_code():
    x = ramp(2, 3, 8, 6)
    dist.broadcast(x, 0)
    expected = x.sin()

    def saved(y):
        torch.save(y, file := io.BytesIO())
        return torch.load(io.BytesIO(file.getvalue()))

    readers = [
        lambda y: y + 0,
        lambda y: torch.from_numpy(y.numpy()),
        lambda y: torch.tensor(y.tolist(), dtype=y.dtype),
        lambda y: torch.from_dlpack(y),
        lambda y: y.transpose(2, 3).reshape(2, 3, 6, 8).transpose(2, 3).clone(),
        lambda y: torch.stack(y.unbind(1), 1),
        copy.deepcopy,
        saved,
    ]
    for reader in readers:
        torch.testing.assert_close(reader(stored(torch.sin, x)), expected, check_stride=False)

    y = stored(torch.sin, x)
    assert "rows cut dim 2 at 0|4|8" in repr(y)
    view, wanted = y[1, :, 2:], expected.clone()
    split(lambda v: v.mul_(2))(view)
    wanted[1, :, 2:] *= 2
    assert is_sharded(y)
    assert view.unsqueeze_(0).shape == (1, 3, 6, 6)
    torch.testing.assert_close(split(lambda v: v + 1)(view), wanted[1:, :, 2:] + 1)
    view += 5  # This gathers, and the base sees it.
    wanted[1, :, 2:] += 5
    torch.testing.assert_close(split(lambda v: v + 1)(y), wanted + 1)

    with torch.inference_mode():
        y = stored(torch.sin, x)
        assert y.max().item() == expected.max().item()


def test_eager_code_sees_the_whole_tensor_and_its_views():
    on_ranks(2, eager_code)


@pytest.mark.parametrize(
    "how",
    [
        {"scale_factor": 2, "mode": "nearest-exact"},
        {"scale_factor": 1.5, "mode": "bicubic"},
        {"size": (13, 9), "mode": "bilinear", "align_corners": True},
    ],
    ids=str,
)
def test_a_resize_between_two_graphs_is_split(how):
    resize, x = torch.compiler.disable(torch.nn.functional.interpolate), torch.randn(1, 2, 8, 6)

    def function(x):
        return resize(x.sin(), **how).cos()

    options = {"world_size": 2, "state": "sharded", "on_unsupported": "error"}
    torch.testing.assert_close(fxvae.simulate(function, x, **options), function(x))
    nodes = fxvae.explain(function, x, **options).to_dict()["nodes"]
    assert [node["rewrite"] for node in nodes if "upsample" in node["op"]] == ["slice-and-trim"]


def test_a_cast_between_two_graphs_that_names_the_same_device_gathers_nothing():
    def cast(x):
        return x.to(x.device, torch.float64)

    def received(cast):
        x = torch.randn(1, 8, 16, 12)
        plan = fxvae.explain(lambda x: cast(x.sin()).sum(1), x, world_size=2, state="sharded")
        return plan.bytes_received

    assert received(torch.compiler.disable(cast)) == received(cast)


def only_one_rank():
    x, rank = torch.ones(1, 2, 8, 6), dist.get_rank()
    box = []
    keep = split(lambda x: box.append(x.sin()), timeout=1)
    keep(x)
    if rank == 0:
        with pytest.raises(fxvae.MissingRankError, match="all must run that op"):
            box[0].sum()
    dist.barrier()
    keep(x)
    with pytest.raises(fxvae.MismatchError, match="sharded input 0: result 0 of call"):
        box[rank].sum()
    assert box[0].sum().item() == pytest.approx(x.sin().sum().item())


def test_an_eager_op_on_only_some_ranks_is_an_error_and_no_hang():
    on_ranks(2, only_one_rank)


def a_failure_between_two_graphs():
    model, x = Frames(), torch.ones(1, 8, 1, 8, 6)

    @torch.compiler.disable
    def may_fail():
        if model.fails:
            raise KeyError

    def step(x, past):
        y = model.decode(x, past)
        may_fail()
        return y + 1

    run, past = split(step), [None] * 3
    run(x, past)
    model.fails = True
    with pytest.raises(KeyError):
        run(x, past)
    model.fails = False
    for use in (lambda: run(x, past), lambda: past[1].sum()):
        with pytest.raises(fxvae.InputError, match="stored by a call that then failed"):
            use()
    torch.testing.assert_close(run(x, [None] * 3), step(x, [None] * 3))


def test_a_failed_call_leaves_no_state_in_use():
    on_ranks(2, a_failure_between_two_graphs)


@pytest.mark.parametrize("grid", [(3, 1), (2, 2)])
def test_a_workspace_that_is_written_between_breaks_stays_sharded(grid):
    w = weight(2, 2, 3, 3)

    def function(x):
        workspace = x.new_zeros(1, 4, *x.shape[2:])
        first, second = workspace.chunk(2, 1)
        torch._dynamo.graph_break()
        first.copy_(F.conv2d(x, w, padding=1))
        torch._dynamo.graph_break()
        second.copy_(F.conv2d(first.tanh(), w, padding=1))
        torch._dynamo.graph_break()
        return workspace.sum(1)

    x = ramp(1, 2, 12, 12)
    with warnings.catch_warnings(action="ignore"):
        sharded, whole = (
            check_split(function, x, grid=grid, state=s) for s in ("sharded", "whole")
        )
    assert max(sharded.plan.bytes_received) < x.nbytes
    assert sharded.plan.work_share == 1
    assert max(whole.plan.bytes_received) >= 2 * x.nbytes


def test_a_call_that_records_gradients_gathers_and_says_so():
    model, z = network("a log line"), torch.randn(1, 8, 8, 8)
    with pytest.warns(fxvae.FxvaeWarning) as heard:
        fxvae.simulate(model, z, world_size=2, state="sharded").sum().backward()
    assert any("records gradients" in str(each.message) for each in heard)
    assert model[0].weight.grad.abs().sum() > 0
