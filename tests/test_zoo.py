"""Every model is exact with nothing gathered, within a budget of work and of collectives."""

from functools import partial

import diffusers
import pytest
import torch

import fxvae
from fxvae.cli.models.presets import PRESETS
from fxvae.driver.partitioned import CapturedGraph
from fxvae.driver.plan import plan_graph
from fxvae.frontend.scalars import use_python_scalars
from fxvae.report.explanation import Explanation
from tests.splitting import relative_error, run_split
from tests.zoo import AUDIO, ZOO, unwrap

#: One of each kind is quick. The others are slow only in that there are many.
QUICK = {"sd", "tiny", "dc", "h3image", "qwenimage", "ltx2"}
#: These have graph breaks.
MAY_GATHER = {"consistency"}
#: Ops that may communicate, and how often. A channel split gathers, and then trades.
BUDGETS = {"halo exchange": 1, "slice-and-trim": 1, "statistics": 1, "all-gather KV": 1}
BUDGETS |= {"channel-split all-to-all": 2, "output": 1}

_MARKS = {"decode": pytest.mark.slow, "encode": pytest.mark.exhaustive}
CALLS = [
    pytest.param(name, method, marks=[] if name in QUICK else [_MARKS[method]])
    for name, case in ZOO.items()
    for method in ["decode", *["encode"] * case.has_encoder]
    if case.available
]
#: CI takes the two that begin with a spectrogram.
QUICK_AUDIO = {("cosmos3_audio", "encode"), ("mmaudio", "encode")}
AUDIO_CALLS = [
    pytest.param(*call, marks=[] if call in QUICK_AUDIO else [pytest.mark.exhaustive])
    for name, case in AUDIO.items()
    for call in ((name, method) for method in case.shapes)
    if case.available
]


def record_row(record_property, name, method, outcome, error):
    """Note the figures for the table in docs/models.md."""
    plan = outcome.plan
    unsplit = {f"`{node['op']}`" for node in outcome.nodes("") if node["rewrite"] == "fallback"}
    unsplit |= {f"code between its {plan.graphs} graphs"} if plan.graphs > 1 else set()
    row = {"model": name, "method": method, "ranks": plan.world_size, "error": error}
    row |= {"work": plan.work_share, "collectives": plan.collectives}
    for item in (*row.items(), ("unsplit", ", ".join(sorted(unsplit)))):
        record_property(*item)


@pytest.mark.parametrize(("name", "method"), CALLS)
def test_model(name, method, record_property):
    case = ZOO[name]
    # Allegro's number of tiles, and so of nodes, grows with the size.
    rows, cols = (10, 8) if name == "allegro" else (13, 11)
    size = case.fixed_size or (rows, cols)
    x = case.latent(*size) if method == "decode" else case.sample(*size)
    x = x + torch.linspace(-1, 1, x.shape[-2])[:, None] + torch.linspace(-0.5, 0.5, x.shape[-1])
    kwargs = case.decode_kwargs(x) if method == "decode" else {}
    vae, serial = case.build(), case.build()
    with torch.no_grad(), torch.random.fork_rng():
        expected = unwrap(getattr(serial, method)(x, **kwargs))
    use_python_scalars(vae)
    outcome = run_split(
        partial(getattr(vae, method), **kwargs),
        x,
        grid=(2, 2) if name in QUICK else 2,
        on_unsupported="gather" if name in MAY_GATHER else "error",
    )
    error, plan = relative_error(unwrap(outcome.result), expected), outcome.plan
    record_row(record_property, name, method, outcome, error)

    assert error <= 1e-4
    if name not in MAY_GATHER:
        assert plan.graphs == 1
        assert plan.work_share <= 1.35
    if name not in {*MAY_GATHER, "allegro"}:
        for node in outcome.nodes(""):
            # One codebook returns its indices too, and a collective carries one dtype.
            extra = (name, node["rewrite"]) == ("vidtok_fsq", "output")
            if node["rewrite"] == "output" and expected.ndim == 5 and len(node["collectives"]) > 2:
                # A clip may travel in parts, but each byte only once.
                assert len(node["collectives"]) <= expected.shape[2]
                assert max(node["bytes_received"]) < expected.nbytes
                continue
            assert len(node["collectives"]) <= BUDGETS.get(node["rewrite"], 0) + extra, node


@pytest.mark.parametrize(("name", "method"), AUDIO_CALLS)
def test_audio(name, method, record_property):
    case = AUDIO[name]
    x, vae = case.input(method), case.build()
    with torch.no_grad(), torch.random.fork_rng():
        expected = unwrap(getattr(case.build(), method)(x))
    use_python_scalars(vae)
    outcome = run_split(getattr(vae, method), x, grid=3)
    error = relative_error(unwrap(outcome.result), expected)
    record_row(record_property, name, method, outcome, error)

    assert error <= 1e-4
    assert outcome.plan.graphs == 1
    assert outcome.plan.work_share <= 1.2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["sd", pytest.param("qwenimage", marks=pytest.mark.exhaustive)])
@torch.no_grad()
def test_half_precision_errs_like_one_device_beside_a_cut_too(name, dtype):
    case = ZOO[name]
    vae, z = case.build(), case.latent(12, 8)
    exact = case.decode(vae, z)
    vae, z = vae.to(dtype), z.to(dtype)
    errors = [
        (image.float() - exact).abs()
        for image in (case.decode(vae, z), run_split(vae.decode, z, grid=(2, 1)).result.sample)
    ]
    seam = exact.shape[-2] // 2
    for rows in (slice(None), slice(seam - 2, seam + 2)):
        serial, split = (error[..., rows, :] for error in errors)
        assert split.max() <= 2 * serial.max()
        assert split.mean() <= 2 * serial.mean()


def _at_full_size(class_name):
    with torch.device("meta"):
        return getattr(diffusers, class_name)().eval()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "method", "shape"),
    [
        (PRESETS["cogvideox"].empty, "decode", (1, 16, 3, 96, 170)),
        (partial(_at_full_size, "AutoencoderKLKVAEVideo"), "decode", (1, 16, 5, 68, 120)),
        (partial(_at_full_size, "AutoencoderKLMochi"), "encode", (1, 3, 7, 1088, 1920)),
    ],
    ids=["cogvideox", "kvaevideo", "mochi"],
)
def test_branches_that_only_real_sizes_take(model, method, shape):
    x = torch.empty(shape, device="meta")
    plan = fxvae.explain(getattr(model(), method), x, world_size=4, grid=(2, 2))
    assert plan.rewrites.keys().isdisjoint({"fallback", "recut"})
    assert plan.work_share <= 1.05


@pytest.mark.exhaustive
def test_local_attention_at_960_by_544_by_121():
    vae = _at_full_size("LTX2VideoDiffusionDecoderModel").to(torch.bfloat16)
    z = torch.empty(1, 128, 16, 17, 30, dtype=torch.bfloat16, device="meta")
    four = fxvae.explain(vae.decode, z, world_size=4, on_unsupported="error")
    # Dynamo takes minutes over this model's loops, so one rank gets the same program.
    (planned,) = four._partitions
    one = Explanation([plan_graph(CapturedGraph(planned.captured, planned.options), 1)])
    output = 3 * 121 * 544 * 960 * z.itemsize
    split, whole = (max(plan.peak_memory) - output for plan in (four, one))
    print(f"work {four.work_share:.3f}, peak less the output {split:,} against {whole:,}")
    assert four.work_share <= 1.1
    assert split <= 1.3 / 4 * whole
