"""Groups, first runs and memory pools, with stand-ins for HCCL and for CANN."""

import gc
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from fxvae.errors import FxvaeWarning, GroupError
from fxvae.runtime import devices
from fxvae.runtime.sync.devices import connect
from fxvae.runtime.sync.groups import find_group, require_backend
from fxvae.support.once import WARNED
from fxvae.targets.ascend import compile_aclgraph, compile_ge, vendor
from tests.targets.ascend import standin
from tests.targets.ascend.lowering import as_rank, lower, trace
from tests.targets.ascend.test_handoff import aten, c10d, npu, one_call

NPU = torch.device("npu", 0)


def test_the_group_that_parallelize_starts_gives_ge_its_communicator(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with (
        mock.patch.object(devices, "_claim_accelerator", return_value="npu"),
        mock.patch.object(dist, "init_process_group") as start,
        mock.patch.object(devices, "set_default_backend"),
    ):
        devices.ensure_group(NPU)
    with as_rank(1, 2, *start.call_args.args) as group:
        require_backend(find_group(None), NPU)
        graph = lower(one_call(c10d.all_gather_into_tensor.default, 2, group), npu(4))
    (gather,) = (node for node in graph.nodes.values() if node.type == "HcomAllGather")
    assert gather.attr["group"].s.decode() == standin.COMMUNICATOR


def test_ge_refuses_a_group_that_also_has_a_cpu_backend():
    with as_rank(0, 1, "cpu:gloo,npu:hccl") as mixed:
        gm = one_call(c10d.all_gather_into_tensor.default, 1, mixed)
        with pytest.raises(GroupError, match=r"HCCL alone.*cpu:gloo,npu:hccl.*new_group"):
            compile_ge(gm, npu(4), {})
        alone = dist.new_group(backend="hccl").group_name
        graph = lower(one_call(c10d.all_gather_into_tensor.default, 1, alone), npu(4))
        assert graph.collectives() == [("all_gather", [4], [4])]


def test_the_communicator_is_opened_after_the_ranks_have_synced():
    sync, properties = mock.Mock(), mock.Mock(uuid="1")
    with (
        as_rank(1, 2),
        standin.hccl() as opened,
        mock.patch.object(torch.npu, "get_device_properties", return_value=properties),
    ):

        def share(own):
            opened.assert_not_called()
            return ["another device", own]

        sync.share = share
        connect(sync, find_group(None), NPU)
    opened.assert_called_once_with(1, init_comm=True)


def test_cann_compiles_before_the_first_run():
    cann = mock.Mock()
    cann.run.return_value = [torch.zeros(4)]
    steps = {name: getattr(cann, name) for name in ("load", "set_hint_shape", "compile", "run")}
    with mock.patch.multiple(standin._Engine, **steps):
        run = compile_ge(one_call(aten.neg.default), [torch.ones(4)], {})
        assert (cann.compile.call_count, cann.run.call_count) == (1, 0)
        (result,) = run(torch.ones(4))
    assert (cann.load.call_count, cann.compile.call_count, cann.run.call_count) == (1, 1, 1)
    assert result is cann.run.return_value[0]


def test_compiling_early_leaves_the_generators_as_they_were():
    before = torch.get_rng_state()
    steps = {name: mock.Mock() for name in ("load", "set_hint_shape")}
    with mock.patch.multiple(standin._Engine, compile=lambda _: torch.rand(1), **steps):
        compile_ge(one_call(aten.neg.default), [torch.ones(4)], {})
    assert torch.get_rng_state().equal(before)


def _pool_of(op, **options):
    """A compiled graph, and the pool that the vendor's own object would capture it in."""
    module = vendor.load_front_end("npugraph_ex._acl_concrete_graph.fx2acl_converter")
    with mock.patch.object(module, "AclGraphCacheInfo", wraps=module.AclGraphCacheInfo) as made:
        run = compile_aclgraph(one_call(op), npu(4), options)
    return run, made.call_args.kwargs["pool"]


@pytest.mark.filterwarnings("error:use_graph_pool")
def test_acl_graphs_share_one_pool_while_any_is_alive():
    graphs, (first, second) = zip(
        _pool_of(aten.neg.default), _pool_of(aten.sin.default), strict=True
    )
    assert first == second is not None
    assert _pool_of(aten.neg.default, clone_output=False)[1] is None
    own = {"use_graph_pool": (0, 99), "reuse_graph_pool_in_same_fx": False}
    assert _pool_of(aten.neg.default, **own)[1] == (0, 99)
    del graphs
    gc.collect()
    assert _pool_of(aten.neg.default)[1] not in (first, None)


@pytest.mark.filterwarnings("error::fxvae.FxvaeWarning")
def test_weights_that_move_under_an_acl_graph_get_one_warning(monkeypatch):
    WARNED.discard("moved weights")
    x, (weight, other) = torch.ones(4), (torch.nn.Parameter(torch.randn(4)) for _ in range(2))
    run = compile_aclgraph(trace(torch.mul, x, weight), [x, weight], {"force_eager": True})
    for each in (weight, weight, other, weight):  # As equal blocks take turns.
        run(x.clone(), each)
    weight.data = weight.data.clone()
    with pytest.warns(FxvaeWarning, match="offloading.*captured again"):
        run(x, weight)
    weight.data = weight.data.clone()
    assert torch.equal(run(x, weight)[0], weight)
