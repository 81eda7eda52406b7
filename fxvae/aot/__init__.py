"""Ahead-of-time artifacts: ``export`` writes one, and ``load`` runs it. See docs/reference.md.

An artifact is a ``folder`` with a ``manifest``, the ``weights``, and one graph for each rank and
example call. ``store`` writes each graph in ``portable`` form, which ``reader`` reads back, and on
request also compiled (``packages`` for AOTInductor, ``air`` for Ascend). ``tracing`` maps the
``arguments`` and ``results`` of a call to the flat inputs and outputs of its graph, and ``owners``
finds the modules that hold its weights. ``artifact`` is the callable that ``load`` returns.

May import every layer but ``compat`` and ``cli``. ``manifest`` and ``folder`` do not import torch,
so that the command line can inspect an artifact quickly.
"""
