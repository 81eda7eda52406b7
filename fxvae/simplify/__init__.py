"""Rewrites of the captured program that are exact in real arithmetic and save work on any device.

Weights are folded inside the graph, so loading or merging other weights cannot leave them stale.
``fxvae.driver.passes`` gives the order. May import ``capture`` and the layers below it.
"""
