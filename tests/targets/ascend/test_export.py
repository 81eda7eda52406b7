"""An artifact from a CPU reaches the vendor's compilers, and ``.air`` holds a rank's graph."""

from pathlib import Path
from unittest import mock

import pytest
import torch
from torch._subclasses import FakeTensorMode

import fxvae
from fxvae.aot.manifest import Manifest
from fxvae.aot.reader import Portable
from fxvae.aot.tracing import Example, trace
from fxvae.lower.emit import emit
from fxvae.options import Options
from fxvae.runtime.sync.consistency import sync_call
from fxvae.support.group_info import GroupInfo
from fxvae.targets.ascend import vendor
from tests.models.exported import Small, assert_exact, latent
from tests.targets.ascend.lowering import ge_graphs, lower, on_npu
from tests.targets.ascend.standin import as_rank

Z = latent(7, 5)


def planned_collectives(path, rank):
    schedule = Portable((path / f"programs/0/rank{rank}.pt2").read_bytes()).schedule()
    return [(each.kind, each.sends, each.receives) for each in schedule]


def test_ge_gets_from_an_artifact_what_it_gets_from_the_backend(tmp_path):
    model, z = Small().half(), Z.half()
    fxvae.export(model.decode, [z], tmp_path, world_size=3)
    traced = trace(model.decode, Example((z,), {}, {}, [z]), 3, Options(), set())
    with as_rank(1, 3) as group:
        inputs = on_npu(traced.inputs)
        theirs = lower(emit(traced.plans[0].plan, 1, group), inputs)
        with (
            ge_graphs() as graphs,
            FakeTensorMode(allow_non_fake_inputs=True),
            mock.patch.object(torch.npu, "is_available", return_value=True),
            mock.patch("fxvae.aot.load.connect") as connect,
            mock.patch(
                "fxvae.aot.load.sync_call", lambda _, timeout: sync_call(GroupInfo(), timeout)
            ),
        ):
            fxvae.load(tmp_path, compiler="ascend_ge", warm_up=False)
    connect.assert_called_once()
    (ours,) = graphs
    assert {value.device.type for value in ours.values} == {"npu"}
    assert ours.collectives() == theirs.collectives() == planned_collectives(tmp_path, 1)
    assert ours.types["Conv2D"] == theirs.types["Conv2D"] == 1


def test_aclgraph_runs_an_artifact_with_the_options_of_its_export(tmp_path):
    options = {"compiler": "ascend_aclgraph", "compiler_options": {"force_eager": True}}
    fxvae.export(Small().decode, [Z], tmp_path, world_size=1, **options)
    assert_exact(fxvae.load(tmp_path, device="cpu")(Z).sample, Small().decode(Z).sample)


def write_graph(graph, options):
    """Stands in for CANN, which turns the converter's graph into the file."""
    Path(str(options["export_path_dir"]), options["export_name"]).write_bytes(graph)


def test_air_holds_each_ranks_graph(tmp_path):
    converter = vendor.load_front_end("torchair._ge_concrete_graph.fx2ge_converter")
    definitions = vendor.load_front_end("torchair._ge_concrete_graph.ge_ir_pb2")
    with mock.patch.object(converter._torchair, "export", write_graph), ge_graphs() as graphs:
        fxvae.export(Small().decode, [Z], tmp_path, world_size=3, compiler="ascend_ge")
    (entry,) = Manifest.read(tmp_path).programs
    assert len(Manifest.read(tmp_path).files) == 1 + 2 * 3
    for rank, files in enumerate(entry.ranks):
        expected = planned_collectives(tmp_path, rank)
        assert graphs[rank].collectives() == expected
        model = definitions.ModelDef.FromString((tmp_path / files["air"]).read_bytes())
        types = [op.type for op in model.graph[0].op]
        assert sum(kind.startswith("Hcom") for kind in types) == len(expected)
        assert types.count("Data") == len(entry.inputs)


def test_a_failure_of_the_toolkit_writes_nothing(tmp_path):
    with pytest.raises(fxvae.CompilerError, match=r"rank 0 as \.air"):
        fxvae.export(Small().decode, [Z], tmp_path / "art", world_size=2, compiler="ascend_ge")
    assert not list(tmp_path.iterdir())
