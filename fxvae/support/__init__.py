"""Helpers that know nothing of sharding, and the wrappers of torch's private names.

May import only ``errors``.
"""
