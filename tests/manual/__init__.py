"""The manual's code, run as it stands on tiny models."""
