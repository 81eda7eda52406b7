"""Finds and builds diffusers autoencoders for the command line.

The partitioner knows ops and not models, so it never imports this folder.
"""
