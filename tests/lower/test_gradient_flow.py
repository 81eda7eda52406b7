"""A gradient goes where autograd sends it on one device: to no more tensors, and to no fewer."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad

import fxvae
from tests.splitting import ramp, weight

pytestmark = pytest.mark.filterwarnings("ignore::fxvae.FxvaeWarning")
needs_traced_hooks = pytest.mark.skipif(torch.__version__ < "2.13", reason="Hooks break the graph.")


def gradients(fn, *inputs):
    """Those of a loss on the first result. What it does not reach gets None."""
    torch.manual_seed(0)
    inputs = [x.detach().clone().requires_grad_() for x in inputs]
    y, *_ = results if isinstance(results := fn(*inputs), tuple) else [results]
    loss = (y * torch.arange(y.numel()).view(y.shape).cos()).sum()
    return y, torch.autograd.grad(loss, inputs, allow_unused=True)


def check(fn, *inputs, grid=(3, 1), **options):
    def split(*inputs):
        return fxvae.simulate(fn, *inputs, world_size=grid[0] * grid[1], grid=grid, **options)

    actual, expected = gradients(split, *inputs), gradients(fn, *inputs)
    torch.testing.assert_close(actual, expected, rtol=1e-10, atol=1e-10)


def conv(x, w):
    return F.conv2d(x, w, padding=1)


@pytest.mark.parametrize(
    "extreme",
    [
        lambda x: x.amax((2, 3)) + 2 * x.amin((1, 2)).sum() + x.max() - 3 * x.min(),
        lambda x: x.max(2).values + x.min(2).values * 2,
        lambda x: x.abs().add(1).norm(-torch.inf, 2) + x.norm(torch.inf, (2, 3))[..., None],
        lambda x: F.adaptive_max_pool2d(x, (4, 3)).sum() + F.adaptive_max_pool2d(x, (2, 6)),
        lambda x: F.max_pool2d(x, 3, 1, 1),
    ],
    ids=["shared evenly", "the first", "norms", "adaptive pools", "pools"],
)
@pytest.mark.parametrize("grid", [(3, 1), (2, 2)])
def test_ties_share_a_gradient_as_on_one_device(extreme, grid):
    x = torch.randint(-1, 2, (1, 2, 7, 6)).double()
    check(extreme, x, grid=grid, on_unsupported="error")


def teacher(x, w):
    with torch.no_grad():
        return conv(x, w)


def added_to_a_frozen_result(x, frozen, w):
    y = teacher(x, frozen)
    y += conv(x, w)
    return y


def added_to_a_detached_result(x, frozen, w):
    y = conv(x, frozen).detach()
    y[:, 1:] += conv(x, w)[:, 1:]
    return y


def written_unseen(x, first, second):
    y = conv(x, first)
    with torch.no_grad():
        y.mul_(3)
    y.detach()[:, :1].round_()
    y.data.add_(conv(x, second).detach())
    return conv(y, first)


def written_unseen_through_frames(x, first, second):
    y = conv(x, first)
    frames = y.unfold(2, 3, 2)
    with torch.no_grad():
        frames[:, :, 1].mul_(3)
        frames.clamp_(-1, 1)
    frames.detach()[:, :1].round_()
    return conv(y, first)


def with_an_unused_root(x, shared, unused):
    y = conv(x, shared).relu()
    spread, mean = torch.var_mean(y * 0, 1)
    return conv(y, shared) + mean, conv((y * y).sqrt(), unused), spread.sqrt()


def only_compared(x, first, second):
    roots = conv(x, first).relu().sqrt()  # Its derivative is infinite in places.
    return conv(x, second) * (roots.flip(2) > 0.5)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, frozen, w: conv(teacher(x, frozen), w),
        lambda x, used, unused: (conv(x, used), conv(x, unused)),
        lambda x, first, second: conv(x, first).mT.zero_().mT + conv(x, second),
        added_to_a_frozen_result,
        added_to_a_detached_result,
        written_unseen,
        written_unseen_through_frames,
        only_compared,
        with_an_unused_root,
        lambda x, used, unused: conv(x, used)[:, torch.tensor([1, 1])],
    ],
    ids=lambda fn: fn.__name__,
)
def test_what_no_gradient_reaches_gets_none(fn):
    check(fn, ramp(1, 2, 7, 5), weight(2, 2, 3, 3), weight(2, 2, 3, 3), split_dims=(2,))


@pytest.mark.parametrize("is_seen", [False, True])
@pytest.mark.parametrize("windows_first", [False, True])
def test_an_argument_that_repeats_elements_gets_each_gradient_once(windows_first, is_seen):
    def writing(a, b):
        rows, windows = (b, a) if windows_first else (a, b)
        with torch.set_grad_enabled(is_seen):
            rows[:, :, 1:3].mul_(3)
        return rows.sin().sum() + windows.cos()

    def with_views(fn):
        def call(x):
            y = x * 1
            rows, windows = y[:, :, :4], y.unfold(2, 3, 2)
            result = fn(windows, rows) if windows_first else fn(rows, windows)
            return result + y.square().sum()

        return call

    x, split = ramp(1, 2, 7, 5), partial(fxvae.simulate, writing, world_size=2)
    actual, expected = (gradients(with_views(fn), x) for fn in (split, writing))
    torch.testing.assert_close(actual, expected, rtol=1e-10, atol=1e-10)


@pytest.mark.slow
def test_ties_and_an_unused_result_with_real_kernels():
    def fn(x):
        return x.amax((2, 3)), (x * x).sqrt()

    check(fn, torch.randint(-1, 2, (1, 2, 6, 4)).double(), grid=(2, 1), compiler="inductor")


def assigned_between_breaks(x, first, second):
    y = conv(x, first)
    torch._dynamo.graph_break()
    doubled = y * 2
    torch._dynamo.graph_break()
    y[:, :1] = 2.5
    torch._dynamo.graph_break()
    return conv(y, second) + doubled


def test_a_graph_that_only_assigns_is_differentiated_too():
    check(
        assigned_between_breaks,
        ramp(1, 2, 7, 5),
        weight(2, 2, 3, 3),
        weight(2, 2, 3, 3),
        split_dims=(2,),
    )


class Normalised(torch.autograd.Function):
    """Its backward is not linear, and is not zero at zero. It gives the scale no gradient."""

    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(x)
        return (x * scale + torch.rand_like(x)).round()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / gradient.norm() + ctx.saved_tensors[0], None


@torch.library.custom_op("fxvae_tests::clipped", mutates_args=())
def clipped(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


clipped.register_fake(torch.empty_like)
clipped.register_autograd(lambda ctx, gradient: gradient.clamp(-0.5, 0.5))


def hooked(x, scale):
    mask, before = x > 0, x.sin()
    x.register_hook(lambda gradient: gradient.clamp(-1, 1))
    x.register_hook(lambda gradient: gradient * mask / 2)
    return x * scale + before


@pytest.mark.parametrize(
    "middle",
    [
        Normalised.apply,
        lambda x, scale: x * Normalised.apply(scale.sum(), 2 * scale.sum()),
        lambda x, scale: clipped(x) * clipped(scale),
        pytest.param(hooked, marks=needs_traced_hooks),
    ],
    ids=["a function", "of a scalar", "an op", "hooks"],
)
def test_a_custom_backward_gets_the_entire_gradient(middle):
    def fn(x, w, scale):
        return conv(middle(conv(x, w), scale), w) + torch.rand(5)

    check(fn, ramp(1, 2, 7, 5), weight(2, 2, 3, 3), weight(1))


@torch.compiler.allow_in_graph
def hidden(x):
    return Normalised.apply(x, 2).sin()


def hooked_view(x):
    view = (y := x.sin()).flatten()
    view.register_hook(lambda gradient: gradient / 2)
    return view, y


@pytest.mark.parametrize(
    ("fn", "cause"),
    [
        (lambda x: (hidden(x),), "allow_in_graph"),
        pytest.param(hooked_view, "shares its memory", marks=needs_traced_hooks),
    ],
)
def test_a_backward_that_cannot_be_followed_is_refused_when_it_is_called(fn, cause):
    y, *_ = fxvae.simulate(fn, ramp(1, 2, 4, 4).requires_grad_(), world_size=2)
    with pytest.raises(fxvae.CaptureError, match=cause):
        y.sum().backward()


@pytest.fixture
def split():
    w = weight(2, 2, 3, 3).requires_grad_()
    options = {"compiler": "eager"}
    return torch.compile(lambda x: conv(x, w).tanh(), backend="vae_pp", options=options), w


def test_a_gradient_penalty_is_refused_and_a_first_derivative_is_not(split):
    (fn, w), x = split, ramp(1, 2, 4, 4).requires_grad_()
    y = fn(x)
    (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    torch.testing.assert_close(slope, torch.autograd.grad(conv(x, w).tanh().sum(), x)[0])
    with pytest.raises(fxvae.CompilerError, match="no second derivative"):
        torch.autograd.grad(y.mean() + slope.square().mean(), w)
    with pytest.raises(fxvae.CompilerError, match="no second derivative"):
        torch.autograd.functional.jvp(fn, x, x)


def test_tangents_and_batched_gradients_are_refused(split):
    (fn, _), x = split, ramp(1, 2, 4, 4)
    with forward_ad.dual_level(), pytest.raises(fxvae.InputError, match="forward-mode"):
        fn(forward_ad.make_dual(x, x))
    y = fn(x.requires_grad_())
    with pytest.raises(fxvae.InputError, match="batched"):
        torch.autograd.grad(y, x, torch.stack([y, y]).detach(), is_grads_batched=True)


def test_transforms_around_a_split_call_equal_eager(split):
    (fn, w), x = split, ramp(1, 2, 4, 4)

    def transformed(fn):
        slope = torch.func.grad(lambda x: fn(x).sum())(x)
        return slope, torch.func.jvp(fn, (x,), (x,)), torch.func.vmap(fn)(torch.stack([x, -x]))

    torch.testing.assert_close(transformed(fn), transformed(lambda x: conv(x, w).tanh()))


def test_inside_a_split_call_vmap_is_exact_and_derivatives_are_refused():
    x, w = ramp(2, 2, 7, 5), weight(2, 2, 3, 3)
    check(lambda x, w: torch.func.vmap(conv, (0, None))(x, w), x, w)
    for fn in (
        torch.func.grad(lambda x: x.sin().sum()),
        lambda x: torch.func.jvp(torch.sin, (x,), (x,)),
    ):
        with pytest.raises(fxvae.CaptureError, match="takes derivatives by itself"):
            fxvae.simulate(fn, x, world_size=2)
