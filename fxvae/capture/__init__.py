"""From Dynamo's graph to a :class:`~fxvae.program.Program` at one concrete shape.

Imports ``fxvae.program`` only: the caller says which ops have rules.
"""
