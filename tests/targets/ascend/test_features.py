"""Every feature under every compiler of an NPU, through the public API on two ranks of HCCL.

No kernel computes here, so these look at what is compiled and launched. test_exact.py has values.
"""

import os
import tempfile
import time
import warnings
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fxvae
from fxvae.api.handle import Handle
from fxvae.driver.compile import graph_for_target
from fxvae.options import OPTIONS
from fxvae.runtime import loading
from tests.models.layers import residual
from tests.models.looping import Looping, is_replayed, latents
from tests.ranks import on_ranks
from tests.targets.ascend import engine
from tests.targets.ascend.standin import count, graphs_in

COMPILERS = ["ascend_ge", "ascend_aclgraph", "eager"]
FEATURES = {}
#: The options that only shape a plan or its checks, which test_models.py lowers for GE.
IN_THE_PLAN = {
    *("grid", "strided_conv", "optimize", "on_unsupported", "exchange", "split_dims", "output"),
    *("strategy", "margin", "tiles", "max_ranks", "hide_exchanges", "hardware", "convolution"),
    *("compiler", "compiler_options", "shapes", "group", "timeout"),
}


def feature(*names):
    """Register a test of these options and methods of a handle."""

    def register(function):
        FEATURES[function.__name__] = function, names
        return function

    return register


class Picture(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.up, self.conv = nn.Upsample(scale_factor=2), nn.Conv2d(3, 3, 3, padding=1)

    def decode(self, z):
        return self.conv(self.up(z.neg()))


def picture():
    return Picture().to("npu"), torch.zeros(1, 3, 8, 8, device="npu")


def clip(frames=9):
    return Looping().to("npu"), latents(frames).to("npu")


def graphs():
    """How many graphs this rank has asked CANN for."""
    return sum(x["device"] == dist.get_rank() for x in graphs_in(Path(os.environ[engine.LOG])))


@contextmanager
def counted():
    """Gives what the block has launched, once it has ended."""
    names, found = ("launches", "collectives", "replays", "aborts"), {}
    before = [*map(count, names), graphs()]
    yield found
    after = [*map(count, names), graphs()]
    found.update((n, b - a) for n, a, b in zip((*names, "graphs"), before, after, strict=True))


@contextmanager
def failing_once(error):
    """Have the last rank raise in place of the next run of a graph, while the others launch."""
    compile_rank, pending = loading.compile_rank, [error] * (dist.get_rank() == 1)

    def failing(*args):
        run = compile_rank(*args)

        def fail_or_run(*inputs):
            if pending:
                raise pending.pop()
            return run(*inputs)

        return fail_or_run

    with mock.patch.object(loading, "compile_rank", failing):
        yield


@feature()
def the_one_line(options):
    vae, z = picture()
    vae.decode = torch.compile(vae.decode, backend="vae_pp", options=options)
    with counted() as first:
        assert vae.decode(z).shape == (1, 3, 16, 16)
    with counted() as warm:
        vae.decode(z)
    name = options["compiler"]
    assert (first["graphs"], warm["graphs"]) == (name == "ascend_ge", 0)
    assert warm["replays"] == (name == "ascend_aclgraph")
    assert bool(warm["collectives"]) == (name == "eager")


@feature("inputs", "serve", "submit", "remove")
def a_leader(options, **more):
    vae, z = picture()
    handle = fxvae.parallelize(vae, inputs="leader", **more, **options)
    if dist.get_rank():
        handle.serve()
    else:
        assert handle.submit(z).result(300).shape == (1, 3, 16, 16)
        handle.remove()


@feature()
def dedicated_ranks(options):
    a_leader(options, leader_computes=False)


@feature("explanation", "was_split", "warm_up")
def replays(options):
    vae, z = clip()
    with fxvae.parallelize(vae, **options) as handle:
        handle.warm_up([z.shape])
        with counted() as longer:
            assert vae.decode(latents(14).to("npu")).shape == (1, 2, 14, 4, 4)
        assert handle.was_split
        assert is_replayed(handle)
    assert longer["graphs"] == 0


@feature("stream")
def streams(options):
    vae, z = clip()
    with fxvae.parallelize(vae, **options) as handle:
        stream = handle.stream()
        assert [stream.decode(x).shape[2] for x in z.split(3, 2)] == [3, 3, 3]


@feature("frames")
def frames(options):
    vae, z = clip()
    with fxvae.parallelize(vae, **options) as handle:
        pieces = list(handle.frames(z))
    assert len(pieces) > 1
    assert torch.cat(pieces, 1).shape == (1, 9, 4, 4, 2)
    assert {(x.device.type, x.dtype) for x in pieces} == {("cpu", torch.uint8)}


class Broken(Picture):
    def decode(self, z):
        for _ in range(3):
            z = self.conv(z)
            torch._dynamo.graph_break()
        return z


@feature("state")
def sharded_state(options):
    vae, z = Broken().to("npu"), picture()[1]
    with fxvae.parallelize(vae, state="sharded", **options), counted() as used:
        assert vae.decode(z).shape == z.shape
    assert (used["graphs"], used["replays"]) == (0, 0)  # Such small graphs run op by op.
    assert used["collectives"] >= 3


@feature("weight_cache")
def prepared_weights(options):
    def warm_launches(weight_cache):
        vae, z = picture()
        with fxvae.parallelize(vae, weight_cache=weight_cache, inputs="trust", **options) as handle:
            vae.decode(z)
            with counted() as warm:
                vae.decode(z)
            (planned,) = handle.explanation._partitions
        assert bool(graph_for_target(planned, 0)[1]) == (weight_cache == "frozen")
        return warm["launches"]

    # No kernel folds a weight, and none copies a prepared one into a graph.
    assert warm_launches("frozen") <= warm_launches("off") - (options["compiler"] == "eager")


@feature("memory_limit")
def bands(options):
    model, x = residual(8).to("npu"), torch.zeros(1, 2, 16, 8, device="npu")
    with fxvae.observe() as seen:
        torch.compile(model, backend="vae_pp", options=options | {"memory_limit": "min"})(x)
    assert "bands" in str(seen.explanation)


@feature()
def a_retry_after_memory_ran_out(options):
    vae, z = picture()
    with fxvae.parallelize(vae, **options), failing_once(torch.OutOfMemoryError()):
        with counted() as used:
            assert vae.decode(z).shape == (1, 3, 16, 16)
        assert used["aborts"] == 1


@feature()
def an_error_on_one_rank(options):
    vae, z = picture()
    with fxvae.parallelize(vae, **options), failing_once(ZeroDivisionError("here")):
        with counted() as failed, pytest.raises(Exception, match="here"):
            vae.decode(z)
        with counted() as following:
            vae.decode(z)
    assert (failed["aborts"], following["aborts"]) == (1, 0)
    # It holds the communicator, which is a new one now.
    assert following["graphs"] == (options["compiler"] == "ascend_ge")


@feature("device_graphs", "mode")
def device_graphs(options):
    vae, z = picture()
    with fxvae.parallelize(vae, mode="reduce-overhead", **options) as handle:
        handle.warm_up([z.shape])
        with counted() as warm:
            vae.decode(z)
    assert warm["replays"] == (options["compiler"] != "ascend_ge")  # Its graph is one launch.


@feature("tune")
def tuning(options):
    vae, z = picture()
    with fxvae.parallelize(vae, **options) as handle:
        (found,) = handle.tune([z.shape], budget=1, on_progress=lambda *_: None)
    assert found.seconds > 0


@feature()
def an_artifact(options):
    _, z = picture()
    with tempfile.TemporaryDirectory() as folder:
        fxvae.export(Picture().decode, [z.cpu()], path := f"{folder}/artifact", world_size=2)
        assert fxvae.load(path, device="npu", **options)(z).shape == (1, 3, 16, 16)


@feature()
def training(options):
    vae, z = picture()
    z.requires_grad_()
    with torch.enable_grad(), fxvae.parallelize(vae, **options):
        if options["compiler"] == "eager":
            vae.decode(z).sum().backward()
            assert z.grad.shape == z.shape
        else:
            with pytest.raises(fxvae.CompilerError, match="is for inference"):
                vae.decode(z).sum().backward()


@feature("devices")
def devices(options):
    """The other rank stays idle, as this one starts a worker of its own."""
    if dist.get_rank() == 0:
        vae, z = picture()
        options = options | {"devices": ["npu:0", "npu:2"]}
        with fxvae.observe() as seen:
            decode = torch.compile(vae.decode, backend="vae_pp", options=options)
            assert decode(z).shape == (1, 3, 16, 16)
        assert seen.explanation._partitions[0].plan.grid.size == 2


def _on_npus(function, *args):
    """Put HCCL in place of the default group of gloo."""
    store, rank = dist.group.WORLD.get_group_store(), dist.get_rank()
    dist.barrier()
    dist.destroy_process_group()
    torch.npu.set_device(rank)
    torch.npu.config.allow_internal_format = True  # ACL graphs turn it off for the process.
    dist.init_process_group("hccl", store=dist.PrefixStore("hccl", store), rank=rank, world_size=2)
    warnings.simplefilter("error", fxvae.FxvaeWarning)
    return function(*args)


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize("name", FEATURES)
def test_a_feature(name, compiler, ge_log):
    on_ranks(2, _on_npus, FEATURES[name][0], {"compiler": compiler})


def test_no_feature_is_left_out():
    public = {name for name in vars(Handle) if not name.startswith("_")}
    covered = {name for _, names in FEATURES.values() for name in names}
    assert covered | IN_THE_PLAN == public | OPTIONS.keys()


def _refused(route):
    vae, z = picture()
    is_follower = route == "leader" and dist.get_rank() == 1
    with warnings.catch_warnings(record=True, action="always") as said, counted() as used:
        if route == "an artifact":
            an_artifact({})
        elif is_follower:
            fxvae.parallelize(vae, inputs=route).serve()
        else:
            with fxvae.parallelize(vae, inputs=route):
                assert [vae.decode(z).shape for _ in range(2)] == [(1, 3, 16, 16)] * 2
    said = [str(each.message) for each in said if each.category is fxvae.FxvaeWarning]
    assert ["op by op" in text and "the op Neg" in text for text in said] == [True][is_follower:]
    assert used["collectives"] >= 4


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("route", ["check", "leader", "an artifact"])
def test_a_graph_that_ge_refuses_on_one_rank_runs_op_by_op_on_all(route, rank, ge_log, monkeypatch):
    monkeypatch.setenv(engine.REFUSED, f"Neg@{rank}")
    on_ranks(2, _on_npus, _refused, route)


def _refused_by_name():
    vae, z = picture()
    with (
        fxvae.parallelize(vae, compiler="ascend_ge"),
        pytest.raises(fxvae.CompilerError, match="Neg"),
    ):
        vae.decode(z)


def test_a_refusal_is_an_error_if_ge_was_asked_for(ge_log, monkeypatch):
    monkeypatch.setenv(engine.REFUSED, "Neg@1")
    on_ranks(2, _on_npus, _refused_by_name)


def _waiting_for_the_device():
    def wait_until_aborted(*_):
        deadline = time.monotonic() + 60
        while count("aborts") == before:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        return [z]

    (vae, z), before = picture(), count("aborts")
    with (
        mock.patch.object(loading, "compile_rank", return_value=wait_until_aborted),
        failing_once(ZeroDivisionError("here")),
        pytest.raises((ZeroDivisionError, fxvae.RankFailedError), match="here"),
    ):
        torch.compile(vae.decode, backend="vae_pp")(z)


def test_an_abort_reaches_a_rank_that_waits_for_its_device(ge_log):
    on_ranks(2, _on_npus, _waiting_for_the_device)
