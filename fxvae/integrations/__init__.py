"""What fxvae knows about diffusers: presets, loading, and the conventions of its autoencoders.

Only entry points import this folder; the partitioner never does.
"""
