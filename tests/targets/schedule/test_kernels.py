"""Kernels that Inductor has really compiled: at every size, under their guards, and on disk."""

import json
import os
import random
import shutil
from pathlib import Path
from unittest import mock

import filelock
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import fxvae
from fxvae.targets.schedule import codegen, kernel_cache
from tests.ranks import on_ranks
from tests.smallest import SMALLEST
from tests.splitting import relative_error

pytestmark = pytest.mark.slow

INDUCTOR = {"compiler": "inductor"}


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def compiled(function):
    return torch.compile(function, backend="vae_pp", options=INDUCTOR)


def counting_builds():
    return mock.patch.object(codegen, "generate", wraps=codegen.generate)


def decode_many_sizes(name, sizes):
    case = SMALLEST[name]
    vae = case.build()
    decode, errors, kernels, shares = compiled(lambda z: case.decode(vae, z)), [], [], []
    for size in sizes:
        z = case.latent(*size)
        with fxvae.observe() as seen:
            errors.append(relative_error(decode(z), case.decode(vae, z)))
        kernels.append(len(kernel_cache._loaded))
        shares.append(seen.explanation.work_share)
    return max(errors), set(kernels), max(shares)


@pytest.mark.parametrize(("name", "count"), [("sd", 20), ("wan21", 4)])
def test_many_sizes_go_through_one_set_of_kernels(name, count):
    others = [(rows, cols) for rows in range(4, 19) for cols in range(4, 19) if rows != cols]
    sizes = [(8, 8), *random.Random(0).sample(others, count - 1)]
    for error, kernels, share in on_ranks(2, decode_many_sizes, name, sizes, seconds=550):
        assert error < 1e-4
        assert len(kernels) == 1
        assert share < 1.5


def norm(x, gain):
    return F.silu(F.normalize(x * gain, dim=1) + 0.5), *torch.var_mean(
        x, (2, 3), correction=0, keepdim=True
    )


def channels_last(*shape):
    return torch.randn(shape).contiguous(memory_format=torch.channels_last)


def test_sizes_of_0_and_1_and_sizes_that_were_equal_at_first():
    run = compiled(norm)

    def check(*shape):
        x, gain = channels_last(*shape), torch.randn(shape[1], 1, 1)
        torch.testing.assert_close(run(x, gain), norm(x, gain), equal_nan=True)

    check(5, 5, 5, 5)
    with counting_builds() as builds:
        for shape in [(2, 3, 4, 7), (1, 19, 1, 7), (1, 32, 6, 1), (3, 17, 2, 2), (0, 4, 3, 3)]:
            check(*shape)
        assert not builds.called
    with pytest.warns(UserWarning, match="degrees of freedom"):
        check(2, 4, 0, 3)
    check(1, 1, 1, 1)
    check(2, 1, 3, 1)


def test_offsets_past_32_bits():
    memory = torch.empty(2**31 + 2**21, dtype=torch.bfloat16)  # Only a few pages are touched.
    x = memory.as_strided((1, 1, 3, 40), (0, 0, 2**30 + 2**19, 1)).copy_(torch.randn(3, 40))
    torch.testing.assert_close(compiled(lambda x: F.silu(x * 3))(x), F.silu(x * 3))


def test_a_launch_outside_a_kernels_guards_gets_another_kernel(monkeypatch, tmp_path):
    """On a CPU Inductor assumes nothing, so this assumes something for it."""
    evaluate = codegen.evaluate

    def assuming(kernel, sizes, *tensors):
        evaluate(kernel, sizes, *tensors)
        if sizes[-1] < 1000:
            tensors[-1].copy_(tensors[0] * 0 + 7)

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(codegen, "evaluate", assuming)
    run, x = compiled(lambda x: x.exp()), torch.zeros(1, 1, 1, 4000)
    with counting_builds() as builds:
        assert [run(x[..., :n]).max() for n in (10, 999, 1000, 4000, 20)] == [7, 7, 1, 1, 7]
    assert builds.call_count == 2


@pytest.mark.parametrize("dims", [(-1,), (-2, -1)])
def test_a_long_sum_keeps_its_precision(dims):
    x = torch.full((1, 1, 2, 2**21), 0.1)
    found = compiled(lambda x: (x * 1.5).mean(dims))(x)
    torch.testing.assert_close(found, (x * 1.5).double().mean(dims).float())


def test_an_op_that_inductor_leaves_to_aten():
    def function(x, gain):
        return torch.special.logit(torch.igamma(gain.abs(), x.abs()), 1e-3) * gain

    for shape in [(2, 3, 4, 5), (1, 4, 1, 9)]:
        x, gain = channels_last(*shape)[..., 1:], torch.randn(shape[1], 1, 1)
        torch.testing.assert_close(compiled(function)(x, gain), function(x, gain))


def builds_of_two_kernels():
    """In a new process, which has nothing but the disk."""

    def function(x):
        return F.silu(x).flip(0).cos()

    x = torch.randn(2, 3, 4, 5, generator=torch.Generator().manual_seed(0))
    with counting_builds() as builds:
        torch.testing.assert_close(compiled(function)(x), function(x))
    dist.barrier()
    return builds.call_count


@pytest.fixture(scope="module")
def filled_cache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cache")
    with mock.patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=str(folder)):
        builds = on_ranks(3, builds_of_two_kernels, fresh=True)
    assert sum(builds) == 2, "one rank compiles each for all"
    return folder


def truncate_library(first, second):
    (library,) = first.glob("*.so")
    library.write_bytes(library.read_bytes()[:4096])


def loosen_guards(first, second):
    (first / "guards.py").write_text("True")


def swap_in_another_kernel(first, second):
    shutil.rmtree(first)
    shutil.copytree(second, first)


def come_from_another_machine(first, second):
    manifest = json.loads((first / "manifest.json").read_text())
    (first / "manifest.json").write_text(json.dumps(manifest | {"key": "other"}, indent=1))


def fill_with_garbage(first, second):
    for path in first.iterdir():
        path.write_bytes(b"\xff\x00garbage")


@pytest.mark.parametrize(
    "damage",
    [
        None,
        truncate_library,
        loosen_guards,
        swap_in_another_kernel,
        come_from_another_machine,
        fill_with_garbage,
    ],
)
def test_only_a_damaged_or_foreign_entry_is_rebuilt(damage, filled_cache, tmp_path, monkeypatch):
    folder = shutil.copytree(filled_cache, tmp_path / "moved")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(folder))
    if damage:
        damage(*sorted(filter(Path.is_dir, (folder / "fxvae").iterdir())))
    assert on_ranks(1, builds_of_two_kernels, fresh=True) == [1 if damage else 0]


def test_the_wait_for_another_process_ends(filled_cache, tmp_path, monkeypatch):
    folder = shutil.copytree(filled_cache, tmp_path / "moved")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(folder))
    entry = min(filter(Path.is_dir, (folder / "fxvae").iterdir()))
    shutil.rmtree(entry)
    with filelock.FileLock(f"{entry}.lock"):
        (message,) = on_ranks(1, error_after_a_short_wait, fresh=True)
    assert f"{entry}.lock" in message


def error_after_a_short_wait():
    kernel_cache.LOCK_SECONDS = 0.1
    with pytest.raises(fxvae.CompilerError, match="Another process") as error:
        builds_of_two_kernels()
    return str(error.value)
