"""Options for a VAE that a framework loads, where the user has no line of Python to put them in."""

from __future__ import annotations

import json
import os
from typing import Any

from fxvae.errors import OptionError


def options_from_environment() -> dict[str, Any]:
    """Return the keywords for ``parallelize`` that ``FXVAE_OPTIONS`` has, as a JSON object."""
    text = os.environ.get("FXVAE_OPTIONS") or "{}"
    try:
        return {**json.loads(text)}
    except (ValueError, TypeError):
        raise OptionError(
            f'FXVAE_OPTIONS={text} is not a JSON object, such as {{"memory_limit": "8GiB"}}.'
        ) from None
