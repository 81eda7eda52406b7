"""The plan: what every rank computes and exchanges, as immutable data, and what that costs.

Imports ``geometry`` and ``program``.
"""
