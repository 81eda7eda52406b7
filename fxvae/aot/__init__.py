"""Ahead-of-time artifacts: ``export`` writes one, and ``load`` runs it. See docs/export.md.

An artifact is a ``folder`` with a ``manifest``, the ``weights``, and a graph for each rank and
call: always ``portable`` (which ``reader`` reads), and on request compiled (``packages``, ``air``).
``tracing`` ties a graph's flat inputs and outputs to the ``arguments`` and ``results`` of a call.

Imports ``inspection``, ``runtime`` and all below them. ``manifest`` and ``folder`` import no torch.
"""
