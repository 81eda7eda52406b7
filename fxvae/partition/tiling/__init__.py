"""Gives whole tiles to ranks, in place of sharding each op."""
