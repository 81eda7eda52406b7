"""Shards a program: decides what each rank computes and exchanges, and verifies the plan.

``search`` tries each input sharding from ``input_layouts``. For each, ``propagate`` walks the graph
and applies one rule from ``rules/`` to each node. A rule asks for regions of its operands, and
``redistribute`` turns those requests into transfers. ``verify`` checks the result.

This folder may import simplify, capture, options, cost, ir, support, geometry and errors.
"""

from fxvae.partition import rules  # noqa: F401  Importing the rules registers them.
