"""Passes that take a plan and return a cheaper one. ``fxvae.driver.passes`` gives their order.

May import ``partition`` and the layers below it.
"""
