"""Checks and timings for whoever has one GPU: `make test-gpu`. See docs/architecture.md.

``runner``, ``report`` and ``wheels`` need only the standard library. ``trials`` runs in the process
of a part, and imports torch and diffusers. Nothing but ``test_kit`` needs pytest.
"""
