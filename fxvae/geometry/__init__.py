"""The integer arithmetic of sharding: rank grids, index sets, layouts, windows and routes.

``window`` decides how wide a halo is, and ``routing`` which rank sends which part of it. This
folder imports neither torch nor any other part of fxvae.
"""
