"""Says what a plan costs, without running it.

``explanation`` is the report that users get, ``handover`` shows what a rank's target is given, and
``summary`` has the few facts that each call needs for its warnings. May import ``driver`` and the
layers below it.
"""
