"""Random ops that read or write a tensor, made to draw what eager draws.

Which number an element gets depends on how the tensor lies in memory: most kernels go in the order
of memory, and some use another algorithm unless the tensor is contiguous. A rank's tensors lie as
suits its compiler, so each such op is run on copies that have the strides of one device.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fxvae.capture.inputs import write_back
from fxvae.capture.mutation import OnCopies
from fxvae.ir.ops import aten
from fxvae.support._torch.dispatch import OpOverload, schema_of, tree_leaves

#: These overwrite their first argument with noise, whatever it held.
RANDOM_FILLS = {
    *("random_", "uniform_", "normal_", "log_normal_", "bernoulli_"),
    *("cauchy_", "exponential_", "geometric_"),
}


#: These only say what tensor to make, which the tensor that is passed in their place says too.
_TENSOR_OPTIONS = ("dtype", "layout", "device", "pin_memory", "memory_format")


def encode_arguments(named: Mapping[str, Any]) -> str:
    """Return the strides of a call's tensors and its numbers, as :data:`draw` takes them."""
    tensors = {name: x for name, x in named.items() if isinstance(x, Tensor)}
    others = named.keys() - {*tensors, *_TENSOR_OPTIONS, "generator"}
    strides = {name: x.stride() for name, x in tensors.items()}
    return json.dumps([strides, {name: named[name] for name in sorted(others)}])


def run_draw(
    op_name: str, text: str, tensors: list[Tensor], generator: torch.Generator | None = None
) -> list[Tensor]:
    """Run a call to :data:`draw` in ATen ops."""
    _, packet, overload = op_name.split(".")
    op = getattr(getattr(aten, packet), overload)
    strides, named = json.loads(text)
    if generator is not None:
        named["generator"] = generator
    for (name, own), x in zip(strides.items(), tensors, strict=True):
        named[name] = torch.empty_strided(x.shape, own, dtype=x.dtype, device=x.device)
        write_back(named[name], x)
    out, pure = op(**named), OnCopies(op)
    results = [pure.results(out), pure.written((), named)]
    return [x.contiguous() for x in tree_leaves(results)]


# An op of its own, because a compiler would choose other strides for the ATen ops.
torch.library.define(
    "fxvae::draw",
    "(str op, str arguments, Tensor[] tensors, Generator? generator=None) -> Tensor[]",
    tags=(torch.Tag.nondeterministic_seeded,),
)
torch.library.impl("fxvae::draw", "default", run_draw)
torch.library.register_fake("fxvae::draw", run_draw)

#: Runs a random op on copies of its tensors. Returns its new results, and then what it has written.
draw = torch.ops.fxvae.draw.default


def depends_on_strides(op: Any) -> bool:
    """Whether an op must be called through :data:`draw`.

    Attention and recurrent layers draw for tensors of their own making, and so need not.
    """
    if torch.Tag.nondeterministic_seeded not in getattr(op, "tags", ()) or op.namespace != "aten":
        return False
    arguments = schema_of(op).arguments
    has_tensors = any(isinstance(each.type, torch.TensorType) for each in arguments)
    return has_tensors and not any(each.name.startswith("dropout") for each in arguments)


def unread_arguments(op: OpOverload) -> tuple[str, ...]:
    """The tensors of which a random op reads only the shape, so that they need no gather."""
    name = op.overloadpacket.__name__
    return ("self", "out") if name in RANDOM_FILLS or name.endswith("_like") else ("out",)
