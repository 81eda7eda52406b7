"""Groups, first runs and memory pools, with stand-ins for HCCL and for CANN."""

import contextlib
import gc
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from fxvae.errors import FxvaeWarning, OptionError
from fxvae.options import Options
from fxvae.options.choices import Choices
from fxvae.runtime import devices
from fxvae.runtime.sync.devices import connect
from fxvae.runtime.sync.groups import find_group, require_backend
from fxvae.support._torch.distributed import backend_of, open_hccl, timeout_of
from fxvae.support.once import WARNED
from fxvae.targets import choose_target
from fxvae.targets.ascend import compile_aclgraph, compile_ge, vendor
from fxvae.targets.ascend.streams import OnFirstStream
from fxvae.tuning.candidates import candidates
from fxvae.workers.group import Groups, Names, Rendezvous
from tests.targets.ascend.lowering import lower, on_npu, trace
from tests.targets.ascend.models import partitions
from tests.targets.ascend.standin import NPU, as_rank, count, graphs_in
from tests.targets.ascend.test_handoff import aten, c10d, npu, one_call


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
    assert gather.attr["group"].s.decode() == "group_name_0"


def test_ge_takes_a_group_that_also_has_a_cpu_backend():
    with as_rank(0, 1, "cpu:gloo,npu:hccl") as mixed:
        graph = lower(one_call(c10d.all_gather_into_tensor.default, 1, mixed), npu(4))
    (gather,) = (node for node in graph.nodes.values() if node.type == "HcomAllGather")
    assert gather.attr["group"].s.decode() == "group_name_0"


@contextlib.contextmanager
def private_groups(ranks, is_local):
    """The groups of a controller whose workers do not exist."""
    rendezvous = Rendezvous(dist.HashStore(), "hccl", ranks, ranks[0], True, 60, is_local)
    groups = Groups(rendezvous, Names.unused(ranks), NPU, lambda: False)
    try:
        yield groups
    finally:
        groups.leave()


def hccl_of(groups):
    return backend_of(groups.computing.process_group, NPU)


@pytest.mark.parametrize("job_rank", [None, 3])
@pytest.mark.parametrize(
    ("op", "args", "node"),
    [
        (c10d.all_gather_into_tensor.default, [2], "HcomAllGather"),
        (c10d.all_reduce.default, ["sum"], "HcomAllReduce"),
        (c10d.all_to_all_single.default, [[3, 0], [4, 0]], "HcomAllToAllV"),
    ],
)
def test_the_collectives_of_devices_convert(op, args, node, job_rank):
    """Its ranks are in no default group, or have another number in it."""
    job = contextlib.nullcontext() if job_rank is None else as_rank(job_rank, 4)
    with job, private_groups([0, 1], is_local=True) as groups:
        graph = lower(one_call(op, *args, groups.computing.name), npu(4))
    (found,) = (each for each in graph.nodes.values() if each.type == node)
    assert found.attr["group"].s.decode() == f"{groups.names.lasting}-inputs"


def test_a_communicator_has_the_same_name_after_a_restart_and_another_beside_it():
    with private_groups([0, 1], True) as first, private_groups([0, 1], True) as second:
        names = [open_hccl(hccl_of(each)) for each in (first, second)]
    with private_groups([0, 1], True) as again:
        assert open_hccl(hccl_of(again)) == names[0] != names[1]


def test_a_private_group_is_aborted_by_the_means_of_hccl():
    with private_groups([0, 1], is_local=True) as groups:
        assert timeout_of(hccl_of(groups)).days >= 1
        before = count("aborts")
        groups.abort()
        assert count("aborts") == before + 1


def test_hccl_does_not_take_the_group_of_a_leader_for_that_of_the_job():
    with as_rank(2, 4), private_groups([2, 3], is_local=False) as groups:
        assert hccl_of(groups).options.global_ranks_in_group == [2, 3]


@pytest.mark.parametrize("own", [None, "61000-61050"])
def test_two_processes_may_use_one_npu(monkeypatch, own):
    monkeypatch.delenv(name := "HCCL_HOST_SOCKET_PORT_RANGE", raising=False)
    if own:
        monkeypatch.setenv(name, own)
    seen = []
    monkeypatch.setattr("fxvae.workers.group.open_hccl", lambda *_: seen.append(os.environ[name]))
    with private_groups([0, 1], is_local=True):
        assert seen == [own or "auto"]
    assert os.environ.get(name) == own


def test_a_ge_graph_gives_its_workspace_back():
    def is_refreshable(options):
        config = lower(one_call(aten.neg.default), npu(4), options).config
        return config.experimental_config.as_dict("max-autotune")[0]["ge.featureBaseRefreshable"]

    assert is_refreshable({}) == "1"
    assert is_refreshable({"experimental_config.memory_efficiency": False}) == "0"


def test_a_ge_graph_stays_on_its_first_stream():
    device = mock.MagicMock()
    device.result.device, device.run.return_value = NPU, [device.result]
    run = OnFirstStream(device.run, NPU)
    with mock.patch.object(torch.npu, "stream", device.switch_to):
        for stream in (device.first, device.first, device.other):
            with mock.patch.object(torch.npu, "current_stream", return_value=stream):
                assert run() == [device.result]
    calls = [call for call in device.mock_calls if "__" not in call[0]]
    assert calls == [
        *[mock.call.run()] * 2,
        mock.call.first.wait_stream(device.other),
        mock.call.switch_to(device.first),
        mock.call.run(),
        mock.call.other.wait_stream(device.first),
        mock.call.result.record_stream(device.other),
    ]


def test_inductor_is_refused():
    with pytest.raises(OptionError, match=r"channels-last.*ascend_ge"):
        choose_target(Options.parse({"compiler": "inductor"}), NPU)


def test_the_communicator_is_opened_after_the_ranks_have_synced():
    def name():
        return backend_of(dist.group.WORLD, NPU).get_hccl_comm_name(0, init_comm=False)

    def share(own):
        assert not name()
        return ["another device", own]

    with as_rank(1, 2):
        connect(mock.Mock(share=share), find_group(None), NPU)
        assert name()


def test_cann_compiles_before_the_first_run(ge_log):
    x = torch.ones(4, device=NPU)
    before = torch.get_rng_state(), torch.npu.get_rng_state()
    run = compile_ge(one_call(aten.neg.default), [x], {})
    assert len(graphs_in(ge_log)) == 1
    assert all(map(torch.equal, before, (torch.get_rng_state(), torch.npu.get_rng_state())))
    assert run(x)[0].shape == x.shape
    assert len(graphs_in(ge_log)) == 1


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


def test_tuning_tries_both_compilers_and_auto_takes_its_choice():
    x, weight = on_npu([torch.empty(1, 4, 8, 8), torch.empty(4, 4, 3, 3)])
    ((planned, _),) = partitions(lambda x, w: torch.conv2d(x, w), [x, weight], 1, {})
    tried = [
        each.changes.get("compiler") for each in candidates(Options(), [planned], [], Choices())
    ]
    assert set(tried) >= {"ascend_ge", "ascend_aclgraph"}
    for compiler in ("ascend_ge", "ascend_aclgraph"):
        tuned = Choices(compiler=compiler)
        assert choose_target(Options(choices=tuned), NPU).name == compiler
        assert choose_target(Options(compiler="eager", choices=tuned), NPU).name == "eager"
