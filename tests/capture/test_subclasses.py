"""A tensor subclass that wraps plain tensors, as quantised weights do, is traced through."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map_only

import fxvae
from tests.splitting import check_split, ramp


class Int8(torch.Tensor):
    """Integers and their scale."""

    def __new__(cls, integers, scale):
        return torch.Tensor._make_wrapper_subclass(cls, integers.shape, dtype=scale.dtype)

    def __init__(self, integers, scale):
        self.integers, self.scale = integers, scale

    def __repr__(self):
        return f"Int8({list(self.shape)})"

    def __tensor_flatten__(self):
        return ["integers", "scale"], None

    @staticmethod
    def __tensor_unflatten__(inner, context, shape, strides):
        return Int8(**inner)

    @classmethod
    def __torch_dispatch__(cls, op, types, args, kwargs=None):
        if op in (torch.ops.aten.detach.default, torch.ops.aten.flip.default):
            return Int8(op(args[0].integers, *args[1:]), args[0].scale)
        return op(*tree_map_only(Int8, lambda x: x.integers * x.scale, args), **kwargs or {})


def kernel(requires_grad=False):
    integers = torch.randint(-127, 128, (2, 2, 3, 3), dtype=torch.int8)
    return torch.nn.Parameter(Int8(integers, torch.tensor(0.01).double()), requires_grad)


def test_a_wrapped_weight_is_split_like_a_plain_one():
    w = kernel()
    outcome = check_split(lambda x: F.conv2d(x, w, padding=1), ramp(1, 2, 8, 6), grid=(2, 2))
    assert outcome.plan.work_share == 1


def test_a_wrapped_tensor_crosses_a_graph_break():
    w = kernel()

    def fn(x):
        flipped = w.flip(2)
        torch._dynamo.graph_break()
        return F.conv2d(x, flipped, padding=1)

    assert check_split(fn, ramp(1, 2, 8, 6), grid=2).plan.graphs == 2


def test_a_gradient_for_a_wrapped_weight_is_refused():
    w = kernel(requires_grad=True)
    with pytest.raises(fxvae.CaptureError, match=r"gradients of Int8.*no_grad"):
        fxvae.simulate(lambda x: F.conv2d(x, w), ramp(1, 2, 8, 6), world_size=2)


class Tagged(torch.Tensor):
    pass


class Doubling(torch.Tensor):
    """Changes what Python's calls do, and wraps nothing."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        return result + result if func is F.conv2d else result


@pytest.mark.parametrize("subclass", [Tagged, Doubling])
def test_a_weight_of_a_plain_subclass_runs_and_gets_its_gradient(subclass):
    w, x = torch.nn.Parameter(ramp(2, 2, 3, 3).as_subclass(subclass)), ramp(1, 2, 8, 6)

    def fn(x):
        return F.conv2d(x, w, padding=1)

    def outcome(function):
        with torch.no_grad():
            inferred = function(x)
        return inferred, torch.autograd.grad(function(x).square().sum(), w)[0]

    compiled = torch.compile(fn, backend="vae_pp", options={"compiler": "eager"})
    for function in (compiled, lambda x: fxvae.simulate(fn, x, world_size=2)):
        torch.testing.assert_close(outcome(function), outcome(fn))
