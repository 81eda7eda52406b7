"""One rank of a job calls, and the others serve."""

import copy
import os
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import fxvae
from fxvae.targets import schedule as schedule_target
from fxvae.workers.group import Groups
from tests.models.layers import Causal
from tests.models.served import METHODS, Look, Vae, assert_decodes, latent, plain
from tests.ranks import on_ranks
from tests.smallest import SMALLEST
from tests.splitting import relative_error
from tests.zoo import ZOO


def led(script, build=Vae, options=None):
    """Run ``script`` on the first rank, while the others serve."""
    vae = build()
    methods = METHODS if build is Vae else None
    options = {"compiler": "eager", "methods": methods, "timeout": 100, **(options or {})}
    with fxvae.parallelize(vae, inputs="leader", **options) as handle:
        if dist.get_rank() == 0:
            return script(vae, handle)
        with pytest.raises(fxvae.GroupError, match=r"calls handle\.serve"):
            vae.decode(latent())
        handle.serve()
        assert "decode" not in vars(vae)
        return handle.was_split


def from_four_threads(vae, handle):
    sizes = [(12, 6), (9, 7), (6, 15), (13, 5)]
    latents = [latent(*sizes[(n + n // 7) % 4]) for n in range(200)]
    reference = Vae()

    def request(z):
        with fxvae.observe() as seen, torch.no_grad():
            picture = vae.decode(z).sample
            error = relative_error(picture, reference.decode(z).sample)
        return error, seen.was_split, seen.explanation.work_share

    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(request, latents))


def test_each_of_200_requests_from_four_threads_gets_its_own_picture():
    answers, *others = on_ranks(3, led, from_four_threads)
    assert len(answers) == 200
    assert all(error < 1e-5 and was_split and share < 1.4 for error, was_split, share in answers)
    assert others == [True, True]


def changing_the_model(vae, handle):
    z = latent()
    assert_decodes(vae, z)
    assert handle.was_split
    vae.is_flipped = True
    vae.up.weight.data += 0.5
    assert_decodes(vae, z)
    vae.is_flipped, vae.shift = False, torch.ones(1)
    vae.out.bias = torch.nn.Parameter(torch.full((1,), 3.0))
    assert_decodes(vae, z)
    assert_decodes(vae.double(), z.double())
    vae.float()
    with torch.autocast("cpu", torch.bfloat16), torch.inference_mode():
        assert_decodes(vae, z)
    hook = vae.up.register_forward_hook(lambda *args: args[-1] * 2)
    assert_decodes(vae, z)
    hook.remove()
    assert_decodes(vae, z)


def calling_in_every_way(vae, handle):
    z, reference = latent(), Vae()

    def check(name, *args, **kwargs):
        actual, expected = (getattr(m, name)(*args, **kwargs) for m in (vae, reference))
        assert type(actual) is type(expected)
        assert relative_error(*(getattr(x, "sample", x) for x in (actual, expected))) < 1e-5
        assert handle.was_split

    check("decode", z=latent(6, 24).mT[..., ::2, :], look=Look(2.0, slice(1, -1)))
    check("both", z.expand(2, -1, -1, -1))
    for _ in range(2):
        for _ in range(2):
            check("remembering", latent())
        vae.previous = reference.previous = None
    items = vae.each([z, -z])
    assert relative_error(next(items), reference.decode(z).sample) < 1e-5
    assert_decodes(vae, z)
    assert relative_error(next(items), reference.decode(-z).sample) < 1e-5
    with pytest.raises(StopIteration, match="end"):
        next(items)
    found = []
    for model in (vae, reference):
        generator, written = torch.manual_seed(1) and torch.Generator().manual_seed(2), z.clone()
        drawn = [model.noisy(z), model.noisy(z), model.noisy(z, generator), model.in_place(written)]
        found.append([*drawn, written, torch.rand(3), torch.rand(3, generator=generator)])
    torch.testing.assert_close(*found)
    check("decode", z, types.SimpleNamespace(gain=3, crop=slice(2), unused=threading.Lock()))
    with torch.enable_grad():
        picture = vae.decode(z).sample.clamp_(0, 1)
        with pytest.raises(fxvae.FxvaeError, match="record no gradients"):
            picture.sum().backward()


def failing_on_each_rank(vae, handle, leader_computes):
    z, start = latent(), time.monotonic()
    with pytest.raises(fxvae.RankFailedError, match=r"^Rank 2 failed: KeyError: 'no such thing'$"):
        vae.failing(z, "raise", 2)
    assert_decodes(vae, z)
    with pytest.raises(torch.OutOfMemoryError, match="Rank 1 failed"):
        vae.failing(z, "memory", 1)
    with pytest.raises(Exception, match="channels"):
        vae.decode(torch.randn(1, 3, 8, 8))
    if leader_computes:
        with pytest.raises(KeyError):
            vae.failing(z, "raise", 0)
    assert_decodes(vae, z)
    assert time.monotonic() - start < 100, "a rank has waited for the timeout"


def all_of_those(leader_computes, vae, handle):
    failing_on_each_rank(vae, handle, leader_computes)
    calling_in_every_way(vae, handle)
    changing_the_model(vae, handle)


@pytest.mark.parametrize("leader_computes", [True, False])
def test_errors_reach_the_caller_and_calls_and_changes_follow_the_leader(leader_computes):
    script = partial(all_of_those, leader_computes)
    _, *others = on_ranks(3, led, script, Vae, {"leader_computes": leader_computes})
    assert others == [True, True]


def two_streams(vae, handle):
    clips = [torch.randn(1, 2, 7, 9, 6), torch.randn(1, 2, 7, 6, 8)]
    expected = [plain(vae)(clip) for clip in clips]
    with handle.stream() as one, handle.stream() as other:
        pieces = []
        for a, b in zip(*(clip.split([1, 4, 2], 2) for clip in clips), strict=True):
            pieces.append((one.decode(a), other.decode(b)))
            assert handle.was_split
            with pytest.raises(fxvae.InputError, match="This stream began with"):
                one.decode(b)
        assert one.state_bytes
        one.reset()
        torch.testing.assert_close(one.decode(clips[1]), expected[1])
    torch.testing.assert_close([torch.cat(each, 2) for each in zip(*pieces, strict=True)], expected)
    torch.testing.assert_close(vae.decode(clips[0]), expected[0])
    with pytest.raises(fxvae.InputError, match="closed"):
        one.decode(clips[0])


@pytest.mark.parametrize("leader_computes", [True, False])
def test_streams_follow_the_leader(leader_computes):
    _, *others = on_ranks(3, led, two_streams, Causal, {"leader_computes": leader_computes})
    assert others == [True, True]


def tiling_a_real_model(vae, handle):
    z = ZOO["sd"].latent(12, 10)
    whole = vae.decode(z, return_dict=False)[0]
    vae.enable_tiling()
    vae.tile_latent_min_size, vae.tile_sample_min_size = 8, 8 * whole.shape[-1] // z.shape[-1]
    reference = copy.deepcopy(vae)
    tiled, expected = vae.decode(z), reference.decode(z)
    assert type(tiled) is type(expected)
    assert relative_error(tiled[0], expected.sample) < 1e-4 < relative_error(whole, tiled.sample)
    vae.disable_tiling()
    reference.disable_tiling()
    actual, expected = (model.encode(whole).latent_dist for model in (vae, reference))
    assert relative_error(actual.mode(), expected.mode()) < 1e-4
    assert actual.sample().shape == z.shape


def build_sd():
    return ZOO["sd"].build()


def test_the_switches_and_the_results_of_diffusers_travel():
    options = {"leader_computes": False}
    assert on_ranks(2, led, tiling_a_real_model, build_sd, options) == [None, False]


def with_default_options():
    case = SMALLEST["sd"]
    vae = case.build()
    spy = mock.patch.object(schedule_target, "kernels_for", wraps=schedule_target.kernels_for)
    with spy as compile_, fxvae.parallelize(vae, inputs="leader") as handle:
        if dist.get_rank():
            handle.serve()
        else:
            for z in (case.latent(8, 7), case.latent(8, 7).flip(-1)):
                assert relative_error(vae.decode(z).sample, plain(vae)(z).sample) < 1e-5
                vae.decoder.conv_in.weight.data.mul_(2)
    return compile_.called, handle.was_split, handle.explanation.work_share < 1.15


@pytest.mark.slow
def test_with_default_options_each_rank_runs_compiled_kernels_on_its_share():
    assert on_ranks(2, with_default_options) == [(True, True, True)] * 2


def queueing(vae, handle):
    z = latent()
    vae.failing(z, 0.0, 1)
    running = handle.submit(z, 3.0, 1, method="failing")
    while not running.running():
        time.sleep(0.01)
    expected = plain(vae)(z).sample
    kept, cancelled = handle.submit(z), handle.submit(z)
    z.zero_()  # The next request's denoising.
    assert cancelled.cancel()
    chained = []
    handle.submit(z).add_done_callback(lambda _: chained.append(vae.decode(z)))
    blocked = threading.Thread(target=handle.submit, args=[z])
    blocked.start()
    blocked.join(0.5)
    assert blocked.is_alive()
    assert not running.cancel()
    blocked.join(60)
    handle.remove()
    torch.testing.assert_close(kept.result(0).sample, expected)
    return len(chained)


def test_the_queue_is_bounded_and_a_waiting_request_can_be_cancelled():
    options = {"leader_computes": False, "max_queued": 2}
    assert on_ranks(2, led, queueing, Vae, options)[0] == 1


def too_slow_once(vae, handle):
    z = latent()
    vae.failing(z, 0.0, 1)
    with pytest.raises(fxvae.MissingRankError, match="timeout=2"):
        vae.failing(z, 5.0, 1)
    assert_decodes(vae, z)


def test_a_late_reply_is_not_taken_for_the_next():
    options = {"leader_computes": False, "timeout": 2}
    assert on_ranks(3, led, too_slow_once, Vae, options)[1:] == [True, True]


def dying(vae, handle):
    assert_decodes(vae)
    vae.failing(latent(), "die", 0)


def dying_when_idle(vae, handle):
    os._exit(1)


def outliving(script):
    start = time.monotonic()
    with pytest.warns(fxvae.FxvaeWarning, match="The leader has died"):
        led(script)
    return time.monotonic() - start


@pytest.mark.parametrize("script", [dying, dying_when_idle])
def test_the_others_return_when_the_leader_dies(script):
    assert max(on_ranks(3, outliving, script, may_die=[0])[1:]) < 100  # The timeout.


def losing_a_rank(vae, handle):
    for call in (lambda: vae.failing(latent(), "die", 1), lambda: vae.decode(latent())):
        with pytest.raises(fxvae.MissingRankError, match="Rank 1 has stopped serving"):
            call()
    return True


def test_a_rank_that_dies_is_named():
    assert on_ranks(3, led, losing_a_rank, may_die=[1], seconds=90)[0]


def test_alone_a_leader_has_a_queue_too():
    vae, go = Vae(), threading.Event()

    def compiler(module, inputs):
        go.wait(60)
        return module

    options = {"max_queued": 0, "timeout": 0.1, "compiler": compiler}
    with fxvae.parallelize(vae, inputs="leader", **options) as handle:
        future = handle.submit(z := latent())
        with pytest.raises(fxvae.QueueFullError, match="max_queued=0"):
            handle.submit(z)
        go.set()
        torch.testing.assert_close(future.result(60).sample, plain(vae)(z).sample)
        with pytest.raises(fxvae.InputError, match="This rank is the leader"):
            handle.serve()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"leader_computes": False}, "needs a leader"),
        ({"inputs": "leader", "leader_computes": False}, "needs another rank"),
        ({"inputs": "leader", "output": "local"}, "would lose the shards"),
        ({"inputs": "leader", "max_queued": -1}, "max_queued=-1"),
        ({"devices": ["cpu"] * 2, "inputs": "trust"}, "Leave out"),
        ({"devices": ["cpu"] * 2, "grid": (3, 1)}, "needs 3 ranks"),
        ({"devices": "cuda:0,cuda:1"}, "or a list"),
        ({"devices": []}, "or a list"),
        ({"devices": ["cpu", "gpu"]}, "'gpu' in devices is no device"),
        ({"devices": ["cuda:98", "cuda:99"]}, "torch finds"),
    ],
)
def test_bad_arguments_are_refused_and_change_nothing(arguments, message):
    with pytest.raises(fxvae.OptionError, match=message):
        fxvae.parallelize(vae := Vae(), **arguments)
    assert "decode" not in vars(vae)


def test_only_parallelize_has_a_leader():
    with pytest.raises(fxvae.OptionError, match="of parallelize and of torch"):
        fxvae.explain(Vae().decode, latent(), world_size=2, devices="all")
    with pytest.raises(fxvae.OptionError, match=r"needs fxvae\.parallelize"):
        torch.compile(Vae().decode, backend="vae_pp", options={"inputs": "leader"})(latent())
    with fxvae.parallelize(Vae()) as handle:
        for member in (handle.serve, handle.submit):
            with pytest.raises(fxvae.InputError, match="needs a leader"):
                member()


def bytes_of_weights_sent():
    """Each rank has loaded the same model. The second's then changes by itself."""
    vae, z, sent = Vae(), latent(), []
    send = Groups.send

    def counting(self, purpose, x, form):
        sent[-1] += x.nbytes
        send(self, purpose, x, form)

    def decode():
        sent.append(-z.nbytes)
        assert_decodes(vae, z)

    with fxvae.parallelize(vae, inputs="leader", compiler="eager") as handle:
        if dist.get_rank():
            change = threading.Thread(target=lambda: (dist.barrier(), spoil(vae), dist.barrier()))
            change.start()
            return handle.serve()
        with mock.patch.object(Groups, "send", counting):
            decode()
            vae.out.bias.data += 1
            decode()
            decode()
            dist.barrier()
            dist.barrier()
            with pytest.raises(fxvae.RankFailedError, match="changed on this rank, and not on the"):
                decode()
            decode()
    return sent


def spoil(vae):
    vae.up.bias.data += 1


def test_a_follower_uses_its_own_weights_while_they_equal_the_leaders():
    first, changed, warm, _, after_its_own_change = on_ranks(2, bytes_of_weights_sent)[0]
    assert (first, changed, warm, after_its_own_change) == (0, 4, 0, 4 + 16)
