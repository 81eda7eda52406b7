"""A real call, ``explain``, ``simulate``, ``diff``, ``export`` and the commands plan alike."""

import json
from contextlib import contextmanager
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from accelerate import cpu_offload
from click.testing import CliRunner
from torch import nn

import fxvae
from fxvae.cli import main
from fxvae.cli.models import conventions
from fxvae.ir.digest import digest, plan_digest, program_digest
from fxvae.report.explanation import Explanation
from tests.models.layers import Recording
from tests.models.looping import Looping, latents
from tests.ranks import on_ranks
from tests.zoo import ZOO

pytestmark = pytest.mark.filterwarnings("ignore::fxvae.FxvaeWarning")
EAGER = {"compiler": "eager"}


def with_a_break(y, index):
    torch._dynamo.graph_break()
    return y.tanh()


class Picture(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Conv2d(2, 4, 3, padding=1), nn.GroupNorm(2, 4))
        self.doubles = np.bool_(True)

    def decode(self, z, scale=1.0):
        y = self.layers(z) * scale
        return y * 2 if self.doubles else y

    def frames(self, z):
        for scale in (1.0, 2.0):
            yield self.decode(z, scale)


CASES = {
    "picture": lambda: (Picture(), latents(1)[:, :, 0]),
    "long clip": lambda: (Looping(), latents(12)),
    "break in a loop": lambda: (Looping(with_a_break), latents(3)),
    "long clip with a break": lambda: (Looping(with_a_break), latents(12)),
}


def plans_of(explanation):
    return [
        (p.role, program_digest(p.captured), plan_digest(p.plan)) for p in explanation._partitions
    ]


def plans_in_diff(report):
    return plans_of(report._findings.variants[0].explanation)


def real_plans(name, method="decode", options=EAGER):
    model, z = CASES[name]()
    with fxvae.parallelize(model, methods=method, **options) as handle:
        list(getattr(model, method)(z))
        return plans_of(handle.explanation)


def plan_hash(plans):
    return digest(each for _, *digests in plans for each in digests)


def exported_hash(folder):
    return json.loads((folder / "manifest.json").read_text())["programs"][0]["plan_hash"]


@pytest.mark.parametrize("name", CASES)
def test_what_is_shown_is_what_runs(name, tmp_path):
    real, other = on_ranks(2, real_plans, name)
    model, z = CASES[name]()
    explanation = fxvae.explain(model.decode, z, world_size=2, **EAGER)
    assert real == other == plans_of(explanation)
    assert real == plans_in_diff(fxvae.diff(model.decode, z, world_size=2, **EAGER))
    assert real == plans_of(fxvae.explain(partial(model.decode, z), world_size=2, **EAGER))
    assert {role for role, *_ in real} == ({"chunk", "delivery"} if "long" in name else {"graph"})

    fxvae.export(model.decode, [z], tmp_path / "artifact", world_size=2, **EAGER)
    if name == "break in a loop":  # An artifact holds no Python, so its graphs are joined.
        assert explanation.graphs > 3
        model.finish = lambda y, index: y.tanh()
        real = plans_of(fxvae.explain(model.decode, z, world_size=2, **EAGER))
    assert exported_hash(tmp_path / "artifact") == plan_hash(real)


@pytest.mark.parametrize(
    ("name", "method", "options"),
    [
        ("picture", "frames", {}),
        ("break in a loop", "decode", {"state": "sharded", "output": "first"}),
        ("long clip", "decode", {"output": "local"}),
    ],
    ids=["generator", "late output", "local output"],
)
def test_explain_follows_a_call_to_its_end(name, method, options):
    real, _ = on_ranks(2, real_plans, name, method, EAGER | options)
    model, z = CASES[name]()
    explanation = fxvae.explain(getattr(model, method), z, world_size=2, **EAGER | options)
    assert plans_of(explanation) == real


def test_offloading_hooks_break_no_graph_and_stay(tmp_path):
    model, z = CASES["picture"]()
    expected, plain = model.decode(z), plans_of(fxvae.explain(model.decode, z, world_size=2))
    cpu_offload(model, torch.device("cpu"))
    assert plans_of(fxvae.explain(model.decode, z, world_size=2)) == plain
    decode = fxvae.load(fxvae.export(model.decode, [z], tmp_path / "artifact", world_size=1))
    torch.testing.assert_close(decode(z), expected)
    assert model.layers[0].weight.is_meta
    assert type(model.doubles) is np.bool_


@pytest.mark.parametrize("name", CASES)
@torch.no_grad()
def test_simulated_ranks_take_the_route(name):
    model, z = CASES[name]()
    split = fxvae.simulate(model.decode, z, world_size=4, grid=(2, 2))
    torch.testing.assert_close(split, model.decode(z))


@torch.no_grad()
def test_simulated_ranks_compile_a_repeating_chunk_once():
    short, long = Recording(), Recording()
    for frames, compiler in ((9, short), (20, long)):
        fxvae.simulate(Looping().decode, latents(frames), world_size=2, compiler=compiler)
    assert short.nodes == long.nodes > 0


def test_a_plain_function_is_planned_as_torch_compile_runs_it():
    model, z = CASES["long clip"]()
    explanation = fxvae.explain(lambda z: model.decode(z), z, world_size=2)
    assert [role for role, *_ in plans_of(explanation)] == ["graph"]


class Coder:
    def __init__(self, vae):
        self.vae, self.decode = vae, conventions.decoder(vae)


def real_plans_of_the_decoder(name, shape):
    coder = Coder(ZOO[name].build())
    with fxvae.parallelize(coder, **EAGER) as handle:
        coder.decode(torch.zeros(shape))
        return plans_of(handle.explanation)


@contextmanager
def explanations():
    """Collect the explanations that are made inside the block."""
    init = Explanation.__init__
    with mock.patch.object(Explanation, "__init__", autospec=True, side_effect=init) as made:
        yield (found := [])
    found += (call.args[0] for call in made.call_args_list)


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("tiny", "--size 32x24"),
        pytest.param("wan21", "--size 32x24 --frames 21", marks=pytest.mark.slow),
    ],
)
def test_the_commands_show_what_runs(name, size, tmp_path):
    ZOO[name].build().save_pretrained(tmp_path / "model")
    flags = f"-m {tmp_path / 'model'} {size} -n 2 --compiler eager --dtype float32 --hardware cpu"
    with explanations() as shown:
        results = [CliRunner().invoke(main, f"{each} {flags}") for each in ("plan", "diff")]
    results.append(CliRunner().invoke(main, f"export {flags} -o {tmp_path / 'artifact'}"))
    assert [each.exit_code for each in results] == [0, 0, 0], [each.output for each in results]
    shape = json.loads(results[0].stdout.partition("latents")[2].partition("]")[0] + "]")
    real, _ = on_ranks(2, real_plans_of_the_decoder, name, shape)
    assert list(map(plans_of, shown)) == [real, real]
    assert exported_hash(tmp_path / "artifact") == plan_hash(real)
    assert (len(real) > 1) == ("frames" in size)
