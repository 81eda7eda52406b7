"""Device graphs, on a CPU backend that replays recorded calls on fixed buffers."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from unittest import mock

import accelerate
import pytest
import torch
import torch.distributed as dist

import fxvae
from fxvae.runtime.graphs.capture import Capture
from fxvae.support.once import WARNED
from tests.models.decoder import Decoder, assert_exact, latent, our_warnings
from tests.models.layers import Causal
from tests.models.looping import is_replayed, latents
from tests.ranks import on_ranks
from tests.replaying import Recorder, Recording, replaying
from tests.targets.schedule.as_on_gpu import as_on_gpu
from tests.targets.schedule.interpreter import interpreted


@contextmanager
def graphs(**given):
    WARNED.clear()
    with torch.no_grad(), interpreted(), replaying(**given) as log:
        yield log


@pytest.fixture
def log():
    with graphs() as log:
        yield log


def split(model=None, **options):
    model = model or Decoder()
    return model, fxvae.parallelize(model, **{"compiler": "inductor", "timeout": 100, **options})


def check(model, seed=1, rows=9):
    z = latent(rows, seed=seed)
    assert_exact(result := model.decode(z), type(model).decode(model, z))
    return result


def warm(model, log, rows=9):
    """Make the two calls after which there is a graph."""
    for seed in range(2):
        check(model, seed, rows)
    assert log.take().count("record") == 1


def replays(model, log, seed=7, rows=9):
    """Return how often one right call has replayed."""
    log.clear()
    check(model, seed, rows)
    return log.take().count("replay")


def together(script, build=Decoder, leader_computes=None):
    """Run a script on all ranks, or else on a leader, whose followers count their replays."""
    with graphs() as log:
        leads = leader_computes is not None
        given = {"inputs": "leader", "leader_computes": leader_computes} if leads else {}
        model, handle = split(build(), memory_limit=None, **given)  # So that nothing retries.
        if not (leads and dist.get_rank()):
            with handle:
                return script(model, handle, log)
        handle.serve()
        return log.count("replay")


@pytest.mark.parametrize("compiler", ["inductor", "eager"])
def test_the_second_call_captures_and_later_ones_replay_before_any_wait(log, compiler):
    model, _ = split(compiler=compiler)
    check(model)
    assert "record" not in log.take()
    check(model, 2)
    assert [event for event in log.take() if event[0] == "r"] == ["record", "replay"]
    results = [check(model, seed) for seed in range(3, 6)]
    assert log.take() == ["hash", "replay", "wait"] * 3
    for seed, result in enumerate(results, 3):
        assert_exact(result, Decoder().decode(latent(seed=seed)))


def test_sizes_share_a_pool_and_modes_share_a_graph(log):
    model, _ = split()
    warm(model, log, 9)
    warm(model, log, 6)
    assert len({id(each.pool) for each in log.recordings}) == 1
    assert [replays(model, log, seed, rows) for seed, rows in enumerate((9, 6, 9))] == [1, 1, 1]
    with torch.inference_mode():
        for seed in range(3):
            check(model, seed)


def test_a_write_to_a_weight_is_seen_and_keeps_the_graph(log):
    model, _ = split()
    warm(model, log)
    model.second[1].weight.data.neg_()  # It is folded, and so prepared.
    assert replays(model, log) == 2, "once on the stale weight, and once more"
    model.first[1].bias.data += 1
    check(model)
    assert log.take() == ["hash", "wait", "replay"], "after a change, the hash comes first"
    assert [replays(model, log) for _ in range(2)] == [1, 1]


def test_an_argument_is_written_once_in_a_call_that_repeats(log):
    model, z = Decoder(), latent()
    model.decode = lambda z: Decoder.decode(model, z.mul_(2))
    split(model)
    for _ in range(3):
        model.decode(z.clone())
    model.second[1].weight.data.neg_()
    log.clear()
    assert_exact(model.decode(given := z.clone()), Decoder.decode(model, z * 2))
    assert log.count("replay") == 2
    assert torch.equal(given, z * 2)


@pytest.mark.parametrize("weight_cache", ["checked", "frozen", "off"])
def test_weights_that_move_end_the_graph_and_are_freed(log, weight_cache):
    model, _ = split(weight_cache=weight_cache)
    warm(model, log)
    old = weakref.ref(model.first[0].weight.untyped_storage())
    model.first[0].weight.data = model.first[0].weight.data * 2
    assert old() is None
    assert not log.recordings
    assert [replays(model, log) for _ in range(4)] == [0, 0, 1, 1]


def test_another_switch_ends_the_graph(log):
    model, _ = split()
    warm(model, log)
    with torch.backends.mkldnn.flags(enabled=False):
        assert not replays(model, log)


def test_offloading_releases_the_graph_and_captures_no_other(log):
    model, _ = split()
    warm(model, log)
    accelerate.cpu_offload(model, "cpu")
    for seed in range(4):
        assert_exact(model.decode(latent(seed=seed)), Decoder().decode(latent(seed=seed)))
        assert not log.recordings
    assert "record" not in log


def test_an_evicted_plan_and_a_removed_handle_take_their_graphs(log, monkeypatch):
    monkeypatch.setenv("FXVAE_MAX_PLANS", "1")
    model, handle = split()
    warm(model, log, 9)
    with our_warnings():
        check(model, rows=6)
        gc.collect()
        assert not log.recordings
        warm(model, log, 9)
    assert replays(model, log) == 1
    handle.remove()
    gc.collect()
    gc.collect()
    assert not log.recordings


def test_random_ops_are_not_captured_nor_repeated(log):
    model, z = Decoder(lambda x: x + torch.randn_like(x)), latent()
    split(model, device_graphs=True)
    with our_warnings() as said:
        for seed in range(4):
            model.second[1].weight.data.neg_() if seed == 3 else None
            torch.manual_seed(seed)
            expected, following = Decoder.decode(model, z), torch.rand(())
            torch.manual_seed(seed)
            assert_exact(model.decode(z), expected)
            assert torch.rand(()) == following
    assert "record" not in log
    assert ["random numbers" in text for text in said] == [True]


def test_threads_get_their_own_results(log):
    model, _ = split()
    warm(model, log)
    barrier = threading.Barrier(4, timeout=60)

    @torch.no_grad()
    def call(seed):
        barrier.wait()
        return model.decode(latent(seed=seed))

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(call, range(24)))
    assert log.count("replay") == 24
    for seed, result in enumerate(results):
        assert_exact(result, Decoder().decode(latent(seed=seed)))


def _skipping_a_call(recording, replay=Recording.replay):
    recording._calls = recording._calls[:-1]
    replay(recording)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (mock.patch.object(Recording, "replay", _skipping_a_call), "first replay differs"),
        (mock.patch.object(Recorder, "record", side_effect=RuntimeError("illegal")), "illegal"),
        (mock.patch.object(Capture, "__init__", side_effect=torch.OutOfMemoryError), "no memory"),
    ],
    ids=["wrong", "refused", "full"],
)
def test_any_doubt_leaves_graphs_out_with_one_warning(log, fault, reason):
    model, _ = split()
    with fault, our_warnings() as said:
        for seed in range(5):
            check(model, seed)
    assert [reason in text for text in said] == [True]
    assert not replays(model, log)
    assert not log.recordings


@pytest.mark.parametrize(
    ("options", "memory", "has_graph"),
    [
        ({}, 2**14, False),
        ({"device_graphs": True}, 2**14, True),
        ({"mode": "reduce-overhead"}, 2**14, True),
        ({"device_graphs": False, "mode": "reduce-overhead"}, 2**40, False),
        ({"hardware": {"multiply_adds_per_second": 1e3}}, 2**40, False),
        ({"memory_limit": 2**30}, 2**40, True),
    ],
    ids=str,
)
def test_auto_wants_a_slow_host_and_memory_to_spare(options, memory, has_graph):
    with graphs(total_memory=memory) as log, our_warnings() as said:
        model, _ = split(**options)
        assert [replays(model, log) for _ in range(3)] == [0, has_graph, has_graph]
    assert not said


def test_the_pool_counts_under_the_memory_limit(log):
    large = fxvae.explain(Decoder().decode, latent(400), world_size=1, compiler="eager")
    model, _ = split(compiler="eager", memory_limit=large.peak_memory[0] * 21 // 20)
    warm(model, log, 40)
    assert [replays(model, log, rows=400) for _ in range(3)] == [0, 0, 0]
    assert not log.recordings, "the large size needs the room"


def test_on_a_device_without_graphs_asking_for_them_warns():
    WARNED.clear()
    model, _ = split(compiler="eager", device_graphs=True)
    with torch.no_grad(), pytest.warns(fxvae.FxvaeWarning, match="device graphs.*runs on cpu"):
        check(model)


def test_warming_up_captures(log):
    model, handle = split()
    handle.warm_up([latent().shape])
    assert replays(model, log) == 1
    assert "record" not in log


def test_an_artifact_replays(log, tmp_path):
    fxvae.export(Decoder().decode, (latent(),), tmp_path / "artifact", world_size=1)
    decode = fxvae.load(tmp_path / "artifact")
    log.clear()
    for seed in range(2):
        assert_exact(decode(latent(seed=seed)), Decoder().decode(latent(seed=seed)))
    assert log == ["replay"] * 2


def clips_and_streams(model, handle, log):
    for frames in (12, 12, 12, 9, 9):
        log.clear()
        assert_exact(model.decode(latents(frames)), Causal().decode(latents(frames)))
        assert is_replayed(handle)
    counts, clips = [log.take().count("replay")], (latents(10), -latents(10))
    streams, pieces = (handle.stream(), handle.stream()), ([], [])
    # One stream's state must outlast the other's pieces, and a whole clip in between.
    for which in (0, 0, 0, 1, 0, 1, 1, 1, 0, 0, 1, None, 1, 0, 0, 1, 1, 0, 1, 0, 1):
        if which is None:
            assert_exact(model.decode(latents(12)), Causal().decode(latents(12)))
        else:
            start = len(pieces[which])
            pieces[which].append(streams[which].decode(clips[which][:, :, start : start + 1]))
        counts.append(log.take().count("replay"))
    for own, clip in zip(pieces, clips, strict=True):
        assert_exact(torch.cat(own, 2), Causal().decode(clip))
    return counts


def assert_repeats_replay(counts):
    """All chunks but the first two of each clip do, once there is a graph."""
    assert (counts[0], counts[12:]) == (7, [10, *[1] * 9])


def test_the_repeating_chunk_of_clips_and_streams_replays(log):
    model, handle = split(Causal())
    assert_repeats_replay(clips_and_streams(model, handle, log))


def test_so_does_one_that_writes_its_state_in_place_as_on_a_gpu(log):
    model, handle = split(Causal())
    with as_on_gpu() as schedules:
        assert_repeats_replay(clips_and_streams(model, handle, log))
    assert any(view.storage in each.donated for each in schedules for view in each.outputs[1:])


def test_a_stream_learns_of_a_changed_weight_before_it_touches_its_state(log):
    model, handle = split(Causal())
    clip, twin = latents(8), Causal()
    with handle.stream() as stream:
        for z in clip[:, :, :7].split(1, 2):
            stream.decode(z)
        for each in (model, twin):
            each.last.weight.data.neg_()
        log.clear()
        assert_exact(stream.decode(clip[:, :, 7:]), twin.decode(clip)[:, :, -4:])
    assert log == ["hash", "wait", "replay"]


@pytest.mark.parametrize("way", ["peers", "leader", "dedicated"])
def test_clips_and_streams_on_three_ranks(way):
    if way == "peers":
        assert_repeats_replay(on_ranks(3, together, clips_and_streams, Causal)[1])
        return
    counts, *others = on_ranks(3, together, clips_and_streams, Causal, way == "leader")
    if way == "leader":
        assert_repeats_replay(counts)
    assert min(others) >= 7 + 10 + 9


def changing_weights(model, handle, log):
    for step in range(12):
        if step == 4:
            model.second[1].weight.data.neg_()
        check(model, step)
    assert handle.was_split
    return log.count("replay")


def test_pictures_and_a_changed_weight_on_three_ranks():
    assert on_ranks(3, together, changing_weights) == [11] * 3
    for computes in (True, False):
        leader, *others = on_ranks(3, together, changing_weights, Decoder, computes)
        assert others == [others[0]] * 2
        assert others[0] >= 8
        assert leader == others[0] * computes


def one_rank_differs(model, handle, log):
    warm(model, log)
    with pytest.raises(fxvae.MismatchError, match="the values of the input"):
        model.decode(latent(seed=dist.get_rank()))
    assert log.take().count("replay") == 1
    assert replays(model, log) == 1
    if dist.get_rank() == 1:
        model.first[1].bias.data += 1
    with pytest.raises(fxvae.MismatchError, match="the weights"):
        model.decode(latent())


def test_ranks_that_differ_learn_it_after_the_replay():
    on_ranks(3, together, one_rank_differs)


def one_rank_fails(model, handle, log):
    is_clip, rank = isinstance(model, Causal), dist.get_rank()
    z = latents(9) if is_clip else latent()
    for _ in range(3):
        model.decode(z)
    before = log.take().count("replay")
    with ExitStack() as stack:
        if rank == 1:
            error = torch.OutOfMemoryError("no room")
            stack.enter_context(mock.patch.object(Capture, "replay", side_effect=error))
        with pytest.raises(torch.OutOfMemoryError, match="no room"):
            model.decode(z)
    failing = log.take().count("replay")
    assert_exact(model.decode(z), type(model).decode(model, z))
    return before > 0, failing, log.count("replay")


@pytest.mark.parametrize(("build", "count"), [(Decoder, 1), (Causal, 7)])
def test_a_rank_that_fails_still_replays_with_the_others(build, count):
    assert on_ranks(3, together, one_rank_fails, build) == [(True, count, count)] * 3


def one_rank_has_no_graph(model, handle, log):
    warm(model, log)
    if dist.get_rank() == 1:  # The same values, at another address.
        model.first[1].bias.data = model.first[1].bias.data.clone()
    counts = [replays(model, log) for _ in range(4)]
    with ExitStack() as stack, our_warnings() as said:
        if dist.get_rank() == 2:
            stack.enter_context(mock.patch.object(Recorder, "record", side_effect=OSError("no")))
        counts += [replays(model, log, rows=6) for _ in range(3)]
    assert len(said) == 1
    assert log.recordings
    dist.destroy_process_group()
    assert not log.recordings, "NCCL would wait for them"
    return counts


def test_all_ranks_replay_or_none_and_graphs_end_before_their_group():
    assert on_ranks(3, together, one_rank_has_no_graph) == [[0, 0, 1, 1, 0, 0, 0]] * 3
