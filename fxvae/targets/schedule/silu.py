"""A SiLU in plain arithmetic, which Inductor writes into a CPU's loop.

Its own calls a library's ``exp`` for each vector, and that takes most of the time of a norm.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

_LN2 = math.log(2)
_BIAS, _MANTISSA_BITS = 127, 23


def silu(x: Tensor) -> Tensor:
    """``x / (1 + 2^t)`` in float32, where ``t = -x / ln 2`` is an integer plus a fraction."""
    t = x * (-1 / _LN2)
    # At these limits the power is 0 or infinite. A NaN comes back through the numerator.
    t = torch.where(t > -_BIAS, t, -_BIAS)
    t = torch.where(t < _BIAS + 1, t, _BIAS + 1)
    integer = t.round()
    power: Tensor = ((integer + _BIAS) * 2**_MANTISSA_BITS).int().view(torch.float32)
    # 2^fraction is (even + odd) / (even - odd) to eight digits, by Padé's approximant of degree 3.
    # That is a shorter chain of ops than a polynomial, and shares the division.
    fraction = t - integer
    square = fraction * fraction
    even = square * (_LN2**2 / 20) + 1 / 2
    odd = (square * (_LN2**3 / 240) + _LN2 / 4) * fraction
    below = even - odd
    return x * below / ((even + odd) * power + below)
