"""The data that passes work on, and the tools that build and compare it.

A *program* is the captured graph at its global shape. A *plan* says what every rank computes and
exchanges for it. May import ``support`` and ``geometry``.
"""
