"""Runs plans, on the ranks of a process group or on simulated ranks in one process.

``compiled_function`` is what Dynamo calls in place of its graph. It passes each call to
``dispatch``, which has ``sync`` check it against the other ranks, finds its ``executable`` in the
``plan_cache``, and runs it. ``audit`` and ``observation`` tell the user whether it was split.

May import ``pipeline`` and the layers below it.
"""
