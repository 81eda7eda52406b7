"""Each kind of op: its legal form computes the same, and the vendor's converter takes it."""

import pytest
import torch
import torch.nn.functional as F

from fxvae.targets.ascend import dialects
from fxvae.targets.ascend.legalize import legalize
from tests.targets.ascend.lowering import lower, on_npu, trace

aten = torch.ops.aten
LINE, IMAGE, VIDEO = (2, 4, 7), (2, 4, 6, 10), (1, 4, 3, 6, 7)


def resize(mode, **size):
    return lambda x: F.interpolate(x, mode=mode, **size)


def steps(x):
    return torch.arange(x.size(-1), device=x.device)


# These need no index gather.
NATIVE = {
    "nearest 1d": (resize("nearest", scale_factor=3.0), LINE),
    "nearest 2d": (resize("nearest", scale_factor=2.0), IMAGE),
    "nearest exact": (resize("nearest-exact", scale_factor=(2.0, 3.0)), IMAGE),
    "nearest 3d in space": (resize("nearest", scale_factor=(1.0, 2.0, 2.0)), VIDEO),
    "nearest 3d": (resize("nearest-exact", size=(6, 12, 14)), VIDEO),
    "nearest down": (resize("nearest", size=(3, 2)), IMAGE),
    "nearest exact down": (resize("nearest-exact", size=(2, 5)), IMAGE),
    "reflect": (lambda x: F.pad(x, (2, 1, 0, 3), "reflect"), IMAGE),
    "reflect 3d": (lambda x: F.pad(x, (1, 1, 1, 1, 2, 0), "reflect"), VIDEO),
    "reflect and crop": (lambda x: F.pad(x, (-2, 3), "reflect"), LINE),
    "replicate": (lambda x: F.pad(x, (1, 2, -1, 1, 4, 0), "replicate"), VIDEO),
    "circular": (lambda x: F.pad(x, (2, 1, 1, 0), "circular"), IMAGE),
    "constant and crop": (lambda x: F.pad(x, (-1, 2, 1, -2), value=0.5), IMAGE),
    "pad of nothing": (lambda x: F.pad(x[..., :0], (1, 2), value=3.0), IMAGE),
    "avg pool 1d": (lambda x: F.avg_pool1d(x, 2), LINE),
    "avg pool padded": (lambda x: F.avg_pool2d(x, 3, 2, 1), IMAGE),
    "avg pool ceil": (lambda x: F.avg_pool2d(x[..., 1:, 1:], 2, 2, 1, True), IMAGE),
    "avg pool 3d": (lambda x: F.avg_pool3d(x, (2, 3, 2), (1, 2, 2), (1, 1, 0), True), VIDEO),
    "avg pool 3d uncounted": (lambda x: F.avg_pool3d(x, 3, 1, 1, False, False), VIDEO),
    "avg pool 3d divisor": (lambda x: F.avg_pool3d(x, 2, divisor_override=3), VIDEO),
    "avg pool frames": (lambda x: F.avg_pool3d(x, (2, 1, 1)), VIDEO),
    "max pool": (lambda x: F.max_pool2d(x, 2), IMAGE),
    "conv 1d": (lambda x, w: F.conv1d(x, w, padding=1), LINE, (3, 4, 3)),
    "conv one stride": (
        lambda x, w: aten.convolution(x, w, None, [2], [1], [1], False, [0], 1),
        VIDEO,
        (3, 4, 3, 3, 3),
    ),
    "conv wide padding": (lambda x, w: F.conv3d(x, w, padding=(2, 0, 1)), VIDEO, (3, 4, 1, 3, 3)),
    "pixel shuffle": (lambda x: F.pixel_shuffle(x, 2), IMAGE),
    "pixel unshuffle": (lambda x: F.pixel_unshuffle(x, 2), IMAGE),
    "repeat interleave": (lambda x: x.repeat_interleave(3, 1), VIDEO),
    "unfold": (lambda x: x.unfold(2, 3, 2), IMAGE),
    "overlap-add": (lambda x: aten.unfold_backward(x, [2, 18], 1, 7, 3), LINE),
    "overlap-add with gaps": (lambda x: aten.unfold_backward(x, [2, 35], -1, 7, 9), LINE),
    "roll": (lambda x: x.roll((1, -2), (2, 3)), IMAGE),
    "slice scatter": (lambda x, y: x.slice_scatter(y, -1, -3), LINE, (2, 4, 3)),
    "put": (lambda x: x.put(steps(x) * 3 - 2, x[:1, :1]), LINE),
    "cat with nothing": (lambda x: torch.cat([x[:, :0], x, x[:, -1:].float()], 1), LINE),
    "var mean": (lambda x: torch.var_mean(x + 1000, (2, 3), correction=0, keepdim=True), IMAGE),
    "var and std": (lambda x: (x.var(), x.std(-1)), IMAGE),
    "extrema": (lambda x: (x.amax((1, -1)), x.amin(2, True), x.min(), *x.min(1)), IMAGE),
    "normalize": (lambda x: F.normalize(x, dim=1), VIDEO),
    "group norm": (lambda x, w, b: F.group_norm(x, 2, w, b), VIDEO, (4,), (4,)),
    "instance norm": (F.instance_norm, IMAGE),
    "layer norm": (lambda x, w: F.layer_norm(x, (7,), w), LINE, (7,)),
    "rms norm": (lambda x, w: (F.rms_norm(x, (7,), w), F.rms_norm(x, (4, 7))), LINE, (7,)),
    "linear": (lambda x, w, b: F.linear(x.mT, w, b), LINE, (5, 4), (5,)),
    "matmul": (lambda x, v: (x @ x.mT, x @ v, v @ v), LINE, (7,)),
    "gelu": (lambda x: (F.gelu(x), F.gelu(x, approximate="tanh")), LINE),
    "activations": (lambda x: (F.softplus(x), F.glu(x, 1), F.relu6(x), x.softmax(1)), LINE),
    "pointwise": (lambda x: (x.lerp(x * x, x), x.sub(2, alpha=3), (-1) ** x.floor()), LINE),
    "logic": (lambda x: ((x > 0) ^ (x < 1), x.isnan(), x.clamp_max(0)), LINE),
    "mixed types": (lambda x: (x == steps(x), steps(x) >= 2.5, steps(x).sqrt()), LINE),
    "float range": (lambda x: x + torch.arange(0.5, 7.0, device=x.device), LINE),
    "factories": (lambda x: torch.ones_like(x) + x.new_full((7,), 2) + x.new_zeros(1), LINE),
    "constant": (lambda x: x * torch.tensor([2.0] * 7).to(x.device), LINE),
}
GATHERS = {
    "nearest by a fraction": (resize("nearest", size=(4, 9, 10)), VIDEO),
    "nearest by a rounded scale": (resize("nearest-exact", scale_factor=2.08), IMAGE),
    "long frames": (lambda x: x.flatten(1).unfold(1, 40, 9), IMAGE),
    "bilinear": (resize("bilinear", scale_factor=2.0), IMAGE),
    "bicubic": (resize("bicubic", size=(7, 13), align_corners=True), IMAGE),
    "trilinear": (resize("trilinear", scale_factor=2.0), VIDEO),
}
CASES = NATIVE | GATHERS


def example(name):
    fn, *shapes = CASES[name]
    generator = torch.Generator().manual_seed(0)
    return fn, [torch.randn(shape, generator=generator, dtype=torch.float64) for shape in shapes]


@pytest.mark.parametrize("dialect", [dialects.ge, dialects.aclgraph])
@pytest.mark.parametrize("name", CASES)
def test_legal_form_is_exact(name, dialect):
    fn, inputs = example(name)
    gm = trace(fn, *inputs)
    legal = legalize(gm, inputs, dialect())
    torch.testing.assert_close(legal.bind(legal.gm)(*inputs), gm(*inputs), rtol=1e-11, atol=1e-11)


@pytest.mark.parametrize("name", CASES)
def test_converter_accepts_the_legal_form(name):
    fn, inputs = example(name)
    inputs = on_npu(inputs)
    with inputs[0].fake_mode:
        gm = trace(fn, *inputs)
    graph = lower(gm, inputs)
    gathers = {"GatherV2", "Index", "IndexByTensor", "GatherElements"} & set(graph.types)
    assert bool(gathers) == (name in GATHERS)
