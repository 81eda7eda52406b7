"""A result that is made frame by frame is gathered part by part, and written once."""

import re
from itertools import cycle

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import fxvae
from fxvae.cost.memory import memory_at_nodes
from fxvae.driver.compile import predict_memory
from fxvae.driver.plan import lower_rank
from fxvae.ir.metadata import info_of
from fxvae.ir.ops import op_name
from tests.models.decoder import Trap, assert_exact, split
from tests.models.layers import Causal, Recording
from tests.ranks import on_ranks
from tests.splitting import GRIDS, check_split, ramp, run_split, weight

WEIGHT = weight(4, 2, 1, 3, 3)
GAIN = weight(4, 1, 1, 1)


def frames(z, dim=2, kernel=WEIGHT):
    return torch.cat([F.conv3d(x, kernel, padding=(0, 1, 1)) for x in z.split(1, dim)], dim)


def unpatchify(x):
    batch, _, count, rows, cols = x.shape
    x = x.view(batch, -1, 2, 2, count, rows, cols).permute(0, 1, 4, 5, 3, 6, 2)
    return x.contiguous().view(batch, -1, count, 2 * rows, 2 * cols)


def ending(outcome):
    """The fetches that bring all ranks the same."""
    (planned,) = outcome.partitions
    fetches = (each for each in planned.plan.instructions if each.collective)
    return [each for each in fetches if len(set(each.transfers[0].route.want)) == 1]


def is_gathered_in_parts(outcome):
    kinds = {each.kind for planned in outcome.partitions for each in planned.plan.collectives}
    return len(ending(outcome)) > 2 and "all_reduce" not in kinds


def copies(outcome, rank=0):
    """The predicted peak in outputs, from the plan and from the graph."""
    (planned,) = outcome.partitions
    peaks = (
        predict_memory(planned, rank).activations,
        max(memory_at_nodes(lower_rank(planned, rank).graph)),
    )
    return max(peaks) / outcome.returned[0][rank][0].nbytes


TAILS = {
    "none": lambda x: x,
    "clamp": lambda x: x.clamp(-1, 1),
    "scale and cast": lambda x: (x * GAIN + 1).float(),
    "unpatchify": lambda x: unpatchify(x).clamp(-1, 1),
    "trim": lambda x: x[:, :, 1:-2].tanh(),
    "squeeze": lambda x: x.tanh().squeeze(0),
    "frames first": lambda x: x.transpose(1, 2).contiguous(),
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last_3d),
    "view": lambda x: x.movedim(1, -1),
    "flat frames": lambda x: x.flatten(3),
}


@pytest.mark.parametrize(("tail", "grid"), list(zip(TAILS, cycle(GRIDS))))
def test_a_clip_exists_once(tail, grid):
    z = ramp(1, 2, 16, 7, 5)
    outcome = check_split(lambda z: TAILS[tail](frames(z)), z, grid=grid)
    assert is_gathered_in_parts(outcome)
    assert copies(outcome) < 1.4
    assert outcome.result.stride() == TAILS[tail](frames(z)).stride()


@pytest.mark.parametrize(
    ("grid", "rows", "cols"), [((4, 1), 3, 4), ((2, 2), 5, 1)], ids=["empty tiles", "equal tiles"]
)
def test_shards_that_are_empty_or_equal(grid, rows, cols):
    outcome = check_split(frames, ramp(1, 2, 4, rows, cols), grid=grid)
    assert is_gathered_in_parts(outcome)


def test_infinities_and_nans_stay_where_they_are():
    outcome = check_split(
        lambda z: frames(z).floor().log(), ramp(1, 2, 4, 6, 5), grid=(2, 1), tolerance=0
    )
    assert is_gathered_in_parts(outcome)
    assert outcome.result.isnan().any()
    assert outcome.result.isinf().any()


def test_a_batch_that_is_decoded_in_slices():
    outcome = check_split(lambda z: frames(z, dim=0), ramp(16, 2, 1, 6, 5), grid=(2, 1))
    assert is_gathered_in_parts(outcome)


@pytest.mark.parametrize(("grid", "output"), [((1, 1), "all"), ((2, 2), "local")])
def test_a_clip_that_is_not_gathered_exists_once_too(grid, output):
    z = ramp(1, 2, 16, 6, 4)
    outcome = run_split(lambda z: frames(z).tanh(), z, grid=grid, output=output)
    expected = frames(z).tanh()[..., : 6 // grid[0], : 4 // grid[1]]
    torch.testing.assert_close(outcome.result, expected)
    assert not ending(outcome)
    assert copies(outcome) < 1.4


def test_several_results_share_one_gather():
    def decode(z):
        clip = frames(z)
        return clip.tanh(), z.cos(), clip.cumsum(2), frames(z * 2)

    outcome = check_split(decode, ramp(1, 2, 4, 6, 5), grid=(2, 1))
    assert len(ending(outcome)) == 1


def test_a_clip_that_something_else_reads():
    def decode(z):
        clip = frames(z)
        return clip.tanh(), clip.mean()

    assert is_gathered_in_parts(check_split(decode, ramp(1, 2, 4, 6, 5), grid=(2, 1)))


@pytest.mark.parametrize("grid", [(1, 1), (2, 1)])
def test_views_of_the_clip_among_the_results(grid):
    def decode(z):
        clip = frames(z).tanh()
        return clip, clip[None], clip[:, :, -1], clip.flip(3)

    check_split(decode, ramp(1, 2, 4, 6, 5), grid=grid)


@pytest.mark.parametrize(
    "tail",
    [
        pytest.param(lambda x: x.flatten(1, 2), id="frames among channels"),
        pytest.param(lambda x: x * torch.arange(4.0).view(4, 1, 1), id="a gain for each frame"),
        pytest.param(lambda x: x[:, :, :2], id="two frames"),
    ],
)
def test_any_other_result_is_gathered_at_once(tail):
    outcome = check_split(lambda z: tail(frames(z)), ramp(1, 2, 4, 6, 5), grid=(2, 1))
    assert len(ending(outcome)) == 1


def test_no_compiler_gets_the_output_buffer():
    compiler = Recording()
    outcome = check_split(frames, ramp(1, 2, 5, 6, 5), grid=(2, 1), compiler=compiler)
    assert compiler.count("convolution")
    types = (info_of(n).type for module in compiler.graphs for n in module.graph.nodes)
    assert outcome.result.shape not in {getattr(type_, "shape", None) for type_ in types}


@pytest.mark.parametrize("exchange", ["all_to_all", "all_gather"])
@pytest.mark.parametrize("tail", [torch.tanh, torch.signbit])
def test_each_byte_travels_once(tail, exchange):
    z = ramp(1, 2, 8, 64, 32)
    outcome = check_split(lambda z: tail(frames(z)), z, grid=(4, 1), exchange=exchange)
    assert is_gathered_in_parts(outcome)
    for received in outcome.nodes("")[-1]["bytes_received"]:
        assert received == pytest.approx(3 / 4 * outcome.result.nbytes, rel=0.02)


def test_a_part_travels_while_a_layer_of_the_next_one_runs():
    outcome = check_split(frames, ramp(1, 2, 16, 6, 5), grid=(2, 1))
    ops = [op_name(node) for node in lower_rank(outcome.partitions[0], 0).graph.nodes]
    flights = re.findall(r"all_gather_into_tensor (.*?)wait_tensor", " ".join(ops))
    assert ["aten.convolution" in each for each in flights] == [True] * 15 + [False]


def test_where_activations_outweigh_it_the_output_buffer_is_allocated_after_the_layers():
    model, z = Causal(8).double(), ramp(1, 2, 6, 8, 8)
    whole = check_split(model.decode, z, grid=(4, 1))
    local = run_split(model.decode, z, grid=(4, 1), output="local")
    assert is_gathered_in_parts(whole)
    assert whole.plan.peak_memory[0] < local.plan.peak_memory[0] + whole.result.nbytes / 4


def test_the_output_buffer_is_not_divided_into_bands():
    model, z = Causal(2, layers=2).double(), ramp(1, 2, 10, 32, 8)
    model.last = torch.nn.Conv3d(2, 8, 1).double()
    with pytest.raises(fxvae.MemoryLimitError) as refusal:
        run_split(model.decode, z, grid=(1, 2), memory_limit=1)
    limit = refusal.value.smallest
    outcome = check_split(model.decode, z, grid=(1, 2), memory_limit=limit, compiler=Recording())
    assert limit < 1.4 * outcome.result.nbytes


def _fail_before_the_end():
    model, z, trap = Causal(), ramp(1, 2, 3, 6, 4, dtype=torch.float32), Trap()

    def fail(_):
        raise torch.OutOfMemoryError("no room")

    decode = split(model.decode, compiler=trap)
    trap.action = fail if dist.get_rank() == 1 else None
    with pytest.raises(torch.OutOfMemoryError if trap.action else fxvae.RankFailedError):
        decode(z)
    trap.action = None
    first = decode(z)
    decode(2 * z)
    assert_exact(first, model.decode(z))


def test_the_group_survives_an_error_and_each_call_has_its_own_output_buffer():
    on_ranks(2, _fail_before_the_end)
