"""Artifacts on real ranks: exact on any group, and all ranks fail together."""

import shutil
from unittest import mock

import pytest
import torch.distributed as dist

import fxvae
from tests.models.exported import Small, assert_exact, latent
from tests.ranks import on_ranks

SIZES = (7, 5), (4, 9)


def refusal(function, *args, **kwargs):
    with pytest.raises(fxvae.FxvaeError) as caught:
        function(*args, **kwargs)
    return str(caught.value)


def serve_on_two_groups(path, sizes):
    """Ranks 1 and 2 load the artifact twice at once, with a different rank in each group."""
    groups = [dist.new_group(ranks) for ranks in ([0, 1, 2], [1, 2, 3])]
    groups = [group for group in groups if group != dist.GroupMember.NON_GROUP_MEMBER]
    with mock.patch("subprocess.Popen", side_effect=AssertionError("It started a compiler.")):
        decoders = [fxvae.load(path, group, timeout=60) for group in groups]
        for size in sizes:
            z = latent(*size)
            for decode in decoders:
                assert_exact(decode(z).sample, Small().decode(z).sample)
        other = fxvae.load(path, groups[0], weights=Small(1)) if dist.get_rank() < 3 else None
    if other:
        assert_exact(other(z).sample, Small(1).decode(z).sample)
    return len(decoders)


@pytest.fixture(scope="module")
def for_three(tmp_path_factory):
    path = tmp_path_factory.mktemp("ranks") / "artifact"
    return fxvae.export(Small().decode, [latent(*size) for size in SIZES], path, world_size=3)


def test_an_artifact_runs_on_any_group_of_its_size(for_three):
    assert on_ranks(4, serve_on_two_groups, for_three, SIZES) == [1, 2, 2, 1]


@pytest.mark.slow
def test_packages_run_on_any_group_with_no_compiler(tmp_path):
    examples = [latent(*SIZES[0])]
    path = fxvae.export(Small().decode, examples, tmp_path, world_size=3, compiler="inductor")
    assert len(list(path.rglob("*.aoti.pt2"))) == 3
    assert on_ranks(4, serve_on_two_groups, path, SIZES[:1], fresh=True) == [1, 2, 2, 1]
    assert on_ranks(3, refuse_then_call_often, path, seconds=120) == [(True, True)] * 3


def refuse_then_call_often(path):
    return load_on_an_older_cpu(path), call_often(path)


def call_often(path):
    """If a package lets gloo's threads wait for the GIL, one call in a few hundred hangs."""
    z, decode = latent(*SIZES[0]), fxvae.load(path, timeout=30)
    first = decode(z).sample
    return all(decode(z).sample.equal(first) for _ in range(300))


def load_on_an_older_cpu(path):
    with mock.patch("fxvae.aot.packages.cpu_features", list):
        message = refusal(fxvae.load, path)
        z, decode = latent(*SIZES[0]), fxvae.load(path, compiler="eager")
    assert_exact(decode(z).sample, Small().decode(z).sample)
    return "was compiled for a CPU with" in message


def fail_in_every_way(path, damaged, other):
    is_odd, z = dist.get_rank() == 1, latent(*SIZES[0])
    pair = dist.new_group([0, 1])
    said = {
        "file": refusal(fxvae.load, damaged if is_odd else path),
        "folder": refusal(fxvae.load, path / "absent" if is_odd else path),
        "artifact": refusal(fxvae.load, other if is_odd else path),
        "weights": refusal(fxvae.load, path, weights=Small(int(is_odd))),
    }
    if dist.get_rank() < 2:
        said["size"] = refusal(fxvae.load, path, pair)
    decode = fxvae.load(path)
    said["unlisted"] = refusal(decode, latent(3, 3))
    said["unlisted on one"] = refusal(decode, latent(3, 3) if is_odd else z)
    said["shapes"] = refusal(decode, latent(*SIZES[is_odd]))
    said["values"] = refusal(decode, z + is_odd)
    assert_exact(decode(z).sample, Small().decode(z).sample)
    following = fxvae.load(path, inputs="broadcast", warm_up=False)
    assert_exact(following(z + is_odd).sample, Small().decode(z).sample)
    return said


def test_all_ranks_raise_and_the_group_stays_usable(for_three, tmp_path):
    damaged = shutil.copytree(for_three, tmp_path / "damaged")
    (damaged / "programs/1/rank1.pt2").write_bytes(b"")
    other = fxvae.export(lambda z: -z, [latent(3, 3)], tmp_path / "other", world_size=3)
    holds = "It holds Small.decode for 3 ranks, called with: z=float32[1, 2, 7, 5]; z="
    expected = {
        "file": ["rank1.pt2 is corrupt", holds],
        "folder": ["no such folder"],
        "artifact": ["the artifact's checksum"],
        "weights": ["the weights conv.weight"],
        "size": ["needs 3 ranks, but the group has 2", holds],
        "unlisted": ["no program for z=float32[1, 2, 3, 3]", holds],
        "unlisted on one": ["no program for z=float32[1, 2, 3, 3]", holds],
        "shapes": ["[1, 2, 4, 9] (cpu) on rank 1"],
        "values": ["the values of the input"],
    }
    for said in on_ranks(3, fail_in_every_way, for_three, damaged, other, seconds=120):
        for case, message in said.items():
            assert all(part in message for part in expected[case]), message


def test_loading_with_no_process_group_is_refused(for_three):
    assert "needs 3 ranks, but there is no process group" in refusal(fxvae.load, for_three)
