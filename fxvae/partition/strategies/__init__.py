"""Ways to shard an op that several families of rules share.

They may import the machinery of ``partition`` and the layers below it, but no rule.
"""
