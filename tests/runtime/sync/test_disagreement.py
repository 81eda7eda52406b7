"""Ranks that hold different things, or of which only some call."""

import gc
import os
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import fxvae
from tests.models.decoder import (
    Decoder,
    assert_split_and_exact,
    latent,
    our_warnings,
    split,
    within,
)
from tests.ranks import on_ranks


def _disagree():
    model, z, is_odd = Decoder(), latent(), dist.get_rank() == 1
    decode = split(model.decode)

    def refused(difference, function, *args):
        with pytest.raises(fxvae.MismatchError, match=difference):
            function(*args)
        assert_split_and_exact(decode, model.decode(z), z)

    other = z.clone()
    other[0, 3, 8, 6] += 1e-6 * is_odd
    refused("values of the input: .* on rank 0; .* on rank 1", decode, other)
    refused(r"shape .*4, 9, 7.* on rank 0; .*4, 10, 7.* on rank 1", decode, latent(9 + is_odd))
    grid = (1, 2) if is_odd else (2, 1)
    refused("option grid: 2×1 on rank 0; 1×2 on rank 1", split(model.decode, grid=grid), z)
    refused("weights .*first_0_weight", split(Decoder(seed=int(is_odd)).decode), z)
    refused("traced ops", decode, z, 1.0 + is_odd)

    # Weights that change once all is compiled.
    bias = model.second[1].bias
    before = bias.clone()
    if is_odd:
        bias.add_(1)
    with pytest.raises(fxvae.MismatchError, match=r"weights .*second_1_bias"):
        decode(z)
    bias.copy_(before)
    assert_split_and_exact(decode, model.decode(z), z)

    # How a rank lays out its memory is no difference.
    own = z.contiguous(memory_format=torch.channels_last) if is_odd else z
    assert_split_and_exact(decode, model.decode(z), own)


def _keep_few_plans():
    """Only one rank drops plans, so it compiles alone what the other still has."""
    os.environ["FXVAE_MAX_PLANS"] = "100" if dist.get_rank() else "2"
    reference, model, made = Decoder(), Decoder(), []

    def compiler(module, inputs):
        made.append(weakref.ref(module))
        return module.forward

    decode = split(model.decode, compiler=compiler)
    with our_warnings() as texts:
        for rows in (5, 6, 7, 8, 7, 9, 7, 6):
            assert_split_and_exact(decode, reference.decode(latent(rows)), latent(rows))
    gc.collect()
    if dist.get_rank() == 0:
        assert (len(made), sum(each() is not None for each in made)) == (6, 2)
        assert ["FXVAE_MAX_PLANS" in text for text in texts] == [True]
    else:
        assert (len(made), texts) == (5, [])


def test_each_difference_is_named_on_every_rank_and_the_next_call_works():
    on_ranks(2, _disagree, seconds=240)


def test_a_process_keeps_its_most_recent_plans_and_ranks_may_keep_others():
    on_ranks(2, _keep_few_plans, seconds=240)


def _use_the_wrong_devices():
    model, z, compiled = Decoder(), latent(), []

    def compiler(module, inputs):
        compiled.append(module)
        return module.forward

    no_cpu = dist.new_group(backend="cuda:gloo")  # As a bare init_process_group() beside a GPU.
    with pytest.raises(fxvae.GroupError, match=r"runs on cpu.*only cuda:gloo.*with gloo"):
        split(model.decode, compiler=compiler, group=no_cpu)(z)

    # The CPU stands in for an accelerator, and gloo for a backend that needs one for each rank.
    decode, properties = split(model.decode, compiler=compiler), mock.Mock()
    with (
        mock.patch("fxvae.runtime.sync.devices._EXCLUSIVE", ["gloo"]),
        mock.patch.object(torch.cpu, "get_device_properties", create=True, return_value=properties),
    ):
        properties.uuid = ["a1", "b2", "a1"][dist.get_rank()]
        with pytest.raises(fxvae.GroupError, match=r"ranks 0, 2 share cpu .UUID a1.*gpu_id"):
            decode(z)
        assert not compiled
        properties.uuid = f"c{dist.get_rank()}"
        assert_split_and_exact(decode, model.decode(z), z)


def _inputs_and_outputs():
    model, rank = Decoder(), dist.get_rank()
    own, expected = latent(seed=rank), model.decode(latent(seed=0))

    broadcast = split(model.decode, inputs="broadcast")
    assert_split_and_exact(broadcast, expected, own)
    assert torch.equal(own, latent(seed=rank))
    assert_split_and_exact(broadcast, expected, torch.zeros(()).expand(own.shape) if rank else own)

    trust = split(model.decode, inputs="trust")
    assert trust(own).shape == expected.shape
    with pytest.raises(fxvae.MismatchError, match="shape"):
        trust(latent(9 + rank))

    z = latent(seed=0)
    first = split(model.decode, output="first")(z)
    shard = split(model.decode, output="local", grid=(2, 1))(z)
    return expected, first, shard


def test_the_options_inputs_and_output():
    (expected, first, top), (_, other, bottom) = on_ranks(2, _inputs_and_outputs, seconds=240)
    torch.testing.assert_close(first, expected)
    assert other.numel() == 0
    assert (top.shape[2], bottom.shape[2]) == (10, 8)
    torch.testing.assert_close(torch.cat([top, bottom], 2), expected)


def _only_the_first_calls():
    model, z = Decoder(), latent()
    decode = split(model.decode, timeout=2)
    split(model.decode)(z)  # The first trace of a process takes each rank a different time.
    for _ in range(2):  # Before the ranks have compiled, and after.
        if dist.get_rank() == 0:
            missing = r"Ranks 1, 2 did not join .* All ranks .* must call"
            with within(2 + 10), pytest.raises(fxvae.MissingRankError, match=missing):
                decode(z)
        dist.barrier()
        assert_split_and_exact(decode, model.decode(z), z)


def test_a_call_on_one_rank_names_the_others_and_leaves_the_group_usable():
    on_ranks(3, _only_the_first_calls, seconds=240)


def test_a_group_that_cannot_carry_the_tensors_is_refused_before_compiling():
    on_ranks(3, _use_the_wrong_devices, seconds=240)


def _in_two_groups():
    rank = dist.get_rank()
    group = [dist.new_group([0, 1]), dist.new_group([2, 3])][rank // 2]
    model, z = Decoder(seed=rank // 2), latent(9 + rank // 2, seed=rank // 2)
    decode = split(model.decode, group=group)
    assert assert_split_and_exact(decode, model.decode(z), z).world_size == 2
    if rank >= 2:
        assert_split_and_exact(decode, model.decode(-z), -z)
        with pytest.raises(fxvae.MismatchError, match=r"on rank 2; .* on rank 3"):
            decode(z * rank)


def test_groups_work_side_by_side_and_alone():
    on_ranks(4, _in_two_groups, seconds=240)
