import copy
import gc
import inspect
import types
import weakref

import numpy as np
import pytest
import torch
import torch.distributed as dist
from diffusers.utils.accelerate_utils import apply_forward_hook

import fxvae
from tests.models.decoder import Decoder, assert_exact, latent
from tests.ranks import on_ranks
from tests.zoo import ZOO


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


class Toy(Decoder):
    """It has what trips a bare torch.compile in the VAEs of diffusers."""

    def __init__(self):
        super().__init__()
        self.negates = np.log2(4) > 1
        self.gains = [np.float64(2), (np.int64(3),)]

    @apply_forward_hook
    def decode(self, z, generator=None):
        picture = super().decode(z, self.gains[0] * self.gains[1][0])
        return -picture if self.negates else picture


def test_numpy_scalars_break_no_graph_and_remove_undoes_everything():
    vae, z = Toy(), latent()
    expected, before = vae.decode(z), dict(vars(vae))
    with fxvae.parallelize(vae, compiler="eager") as handle:
        assert handle.explanation is None
        assert_exact(vae.decode(z), expected)
        assert handle.explanation.graphs == 1
        assert not handle.was_split  # There is one rank.
        assert list(inspect.signature(vae.decode).parameters) == ["z", "generator"]
        assert fxvae.explain(vae.decode, z, world_size=2).collectives
    assert vars(vae).keys() == before.keys()
    assert all(vars(vae)[name] is value for name, value in before.items())
    handle.remove()


def test_a_second_call_replaces_the_first():
    vae, compiled = Toy(), []

    def compiler(module, inputs):
        compiled.append(module)
        return module.forward

    first = fxvae.parallelize(vae, compiler="eager")
    second = fxvae.parallelize(types.SimpleNamespace(vae=vae), compiler=compiler)
    with pytest.raises(fxvae.OptionError):
        fxvae.parallelize(vae, grid=(2, 2))
    first.remove()
    vae.decode(latent())
    assert len(compiled) == 1
    second.remove()
    assert "decode" not in vars(vae)
    assert isinstance(vae.negates, np.bool_)


def test_a_warm_shape_never_compiles_again_however_it_is_called():
    vae = Toy()
    handle = fxvae.parallelize(vae, compiler="eager")
    handle.warm_up([(1, 4, 9, 7), latent(5, 5)])
    with torch.compiler.set_stance("fail_on_recompile"):
        vae.decode(latent())
        vae.decode(z=latent(5, 5), generator=torch.Generator())
    with pytest.raises(fxvae.InputError, match="list of shapes"):
        handle.warm_up((1, 4, 9, 7))
    with pytest.raises(fxvae.InputError, match="splits decode"):
        handle.warm_up([(1, 3, 8, 8)], "encode")


def test_each_vae_has_graphs_of_its_own():
    first, second = Toy(), Toy()
    handles = [fxvae.parallelize(vae, compiler="eager") for vae in (first, second)]
    with torch._dynamo.config.patch(recompile_limit=1):
        for vae, handle in zip((first, second), handles, strict=True):
            for rows in (3, 4, 5):
                vae.decode(latent(rows))
                assert handle.explanation is not None


def test_a_copy_runs_on_its_own_weights_and_the_original_can_be_freed():
    vae = Toy()
    fxvae.parallelize(vae, compiler="eager")
    before, twin = vae.decode(latent()), copy.deepcopy(vae)
    twin.second[1].bias.add_(1)
    assert_exact(twin.decode(latent()), before - 6)
    weight = weakref.ref(vae.first[0].weight)
    del vae
    gc.collect()
    assert weight() is None


def test_a_call_that_compiles_nothing_is_reported():
    vae = Toy()
    handle = fxvae.parallelize(vae)
    with (
        torch.compiler.set_stance("force_eager"),
        pytest.warns(fxvae.FxvaeWarning, match="unsplit"),
    ):
        vae.decode(latent())
    assert handle.explanation is None


def test_bad_arguments_change_nothing(monkeypatch):
    vae = Toy()
    with pytest.raises(fxvae.InputError, match="not str"):
        fxvae.parallelize("stabilityai/sd-vae-ft-mse")
    with pytest.raises(fxvae.OptionError, match="Did you mean 'grid'"):
        fxvae.parallelize(vae, gird=(1, 1))
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.delenv("RANK", raising=False)
    with pytest.raises(fxvae.GroupError, match="Launch with torchrun"):
        fxvae.parallelize(vae)
    assert "decode" not in vars(vae)


def _round_trip(name):
    case = ZOO[name]
    vae, pixels = case.build(), case.sample(6, 5)

    def sample():
        return vae.encode(pixels).latent_dist.sample(torch.Generator().manual_seed(3))

    z = sample()
    picture = case.decode(vae, z)
    handle = fxvae.parallelize(vae, compiler="eager")
    for call, expected in ((sample, z), (lambda: case.decode(vae, z), picture)):
        assert_exact(call(), expected)
        assert handle.was_split
        assert handle.explanation.graphs == 1


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("hunyuanrefiner", marks=pytest.mark.slow),
        pytest.param("hunyuanvideo15", marks=pytest.mark.exhaustive),
    ],
)
def test_real_vaes_encode_sample_and_decode_in_one_graph_each(name):
    on_ranks(2, _round_trip, name, seconds=500)


def _on_part_of_a_mesh():
    mesh = dist.init_device_mesh("cpu", (2, 1, 2), mesh_dim_names=("data", "ring", "ulysses"))
    vae, z = Toy(), latent(seed=dist.get_rank() // 2)
    expected = vae.decode(z)
    handle = fxvae.parallelize(vae, compiler="eager", group=mesh["ring", "ulysses"])
    assert_exact(vae.decode(z), expected)
    assert handle.explanation.world_size == 2


@pytest.mark.slow
def test_a_mesh_may_be_part_of_the_world():
    on_ranks(4, _on_part_of_a_mesh, seconds=240)
