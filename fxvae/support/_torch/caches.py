"""Torch's process-wide caches that grow with every shape."""

from fxvae.support._torch import explaining_missing_names

with explaining_missing_names():
    from torch._subclasses.fake_tensor import FakeTensorMode


def forget_traced_shapes() -> None:
    """Empty the cache of ops on fake tensors. The next trace fills it again."""
    FakeTensorMode.cache_clear()
