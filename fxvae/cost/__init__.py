"""The cost model: a rank's work and traffic, and predictions of its time and memory.

May import ``ir`` and the layers below it. ``hardware`` imports no torch, so options can use it.
"""
