"""Compares the result of a call with that of the unmodified model."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fxvae.cli import console
from fxvae.errors import FxvaeError


@dataclass(frozen=True)
class Comparison:
    """The split call against the plain one. Errors are relative to the largest value."""

    split_seconds: float
    plain_seconds: float
    error: float
    limit: float
    #: In dB, over the range of the plain result. Only for an approximate strategy.
    psnr: float | None = None

    def report(self, first_seconds: float) -> None:
        """Print the figures, and raise if the error is more than rounding."""
        speedup = self.plain_seconds / self.split_seconds
        compiling = max(0.0, first_seconds - self.split_seconds)
        console.report("compile", f"{compiling:.1f} s, once")
        console.report("split", f"{self.split_seconds:.3f} s, warm ({speedup:.2f}x)")
        console.report("one device", f"{self.plain_seconds:.3f} s, warm, eager")
        error = f"{self.error:.1e} of the largest value"
        if self.psnr is not None:
            console.report("error", f"{error}, PSNR {self.psnr:.1f} dB")
            return
        console.report("error", f"{error} (rounding allows {self.limit:.1e})")
        if not self.error <= self.limit:
            raise FxvaeError(
                f"The result differs from one device's by {self.error:.1e}, which is more than "
                "rounding, so nothing was written. Please report this command as a bug."
            )


@contextmanager
def full_float32(device: torch.device) -> Iterator[None]:
    """Turn off TF32 on CUDA and HF32 on Ascend, which convolutions use by default.

    They keep 10 or 11 bits of each factor. Their rounding is over the limit for float32, and a
    limit that allowed for it would hide a faint seam.
    """
    switches: list[tuple[object, str]] = [
        (torch.backends.cudnn, "allow_tf32"),
        (torch.backends.cuda.matmul, "allow_tf32"),
    ]
    if device.type == "npu":
        npu = torch.get_device_module(device)
        switches += [(npu.conv, "allow_hf32"), (npu.matmul, "allow_hf32")]
    with ExitStack() as stack:
        for owner, name in switches:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, False)
        yield


def least_limit(dtype: torch.dtype) -> float:
    """Return the error that counts as rounding in any model."""
    return max(1e-4, 2 * torch.finfo(dtype).eps)


def rounding_limit(
    vae: Any, plain: Callable[[Tensor], Tensor], argument: Tensor, expected: Tensor, seed: int
) -> float:
    """Return the error that counts as rounding in this model, which is left in a wider dtype.

    ``expected`` is what ``plain`` gives under ``seed``.
    """
    least = least_limit(argument.dtype)
    torch.manual_seed(seed + 1)
    if distance(plain(argument), expected) > least:  # A wider dtype would draw other noise.
        return least
    wider = torch.float64 if argument.dtype == torch.float32 else torch.float32
    lacks_it = wider == torch.float64 and argument.device.type == "npu"
    device = "cpu" if lacks_it else argument.device
    vae.to(device, wider)
    # If one device is off by e, and the split by up to 2e, they differ by up to 3e.
    return max(least, 3 * distance(expected, plain(argument.to(device, wider))))


def psnr(actual: Tensor, expected: Tensor) -> float:
    if actual.shape != expected.shape:
        return float("nan")
    actual, expected = actual.cpu().double(), expected.cpu().double()
    noise = (actual - expected).square().mean()
    return float(10 * torch.log10((expected.max() - expected.min()).square() / noise))


def distance(actual: Tensor, expected: Tensor) -> float:
    if actual.shape != expected.shape:
        return float("inf")
    actual, expected = actual.cpu().float(), expected.cpu().float()
    return float((actual - expected).abs().max() / expected.abs().max().clamp(min=1e-30))
