"""Measures the planner's choices on the user's device, and keeps the winners.

``tuner`` takes a call through three stages: the cost model's ``figures``, the algorithms of its
``layers``, and then whole plans. ``probes`` compiles the small programs of the first two. For the
third, ``search`` compares ``trials`` of the ``candidates``. ``jury`` gives all ranks one verdict.
``runtime/records.py`` stores it, and ``runtime/choosing.py`` hands it to later calls.

May import ``debug`` and the layers below it.
"""
