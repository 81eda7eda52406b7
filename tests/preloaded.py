"""Imported by the server that ranks fork from, so that no rank repeats what every rank needs."""

import gc

import diffusers.models.autoencoders  # noqa: F401
import pytest  # noqa: F401
import torch

import fxvae.api.backend
import fxvae.api.parallelize
import tests.zoo  # noqa: F401
from tests import settings

settings.apply()
# Dynamo and Inductor import most of their modules, and fill their tables, on first use.
if torch.accelerator.current_accelerator() is None:  # Dynamo would start it, and forks could not.
    str(fxvae.explain(lambda x: x.sin(), torch.empty(1, 1, 4, 4), world_size=2))
    torch.compiler.reset()
gc.freeze()
