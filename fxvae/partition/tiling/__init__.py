"""Tile parallelism: gives entire tiles to ranks, in place of sharding each op.

``model_tiles`` finds the tiles of a model's own tiling, and ``overlapped_tiles`` makes tiles for
``strategy="overlap"``. Both mark each node with its owner, and ``ownership`` plans those nodes.
They may import the rest of ``partition``, except for its rules.
"""
