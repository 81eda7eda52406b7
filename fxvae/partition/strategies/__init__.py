"""Ways to shard an op that several families of rules share."""
