"""Finds and builds diffusers autoencoders for the command line."""
