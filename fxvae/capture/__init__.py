"""From Dynamo's graph to a :class:`~fxvae.ir.program.Program` at one concrete shape.

Imports ``fxvae.ir.program`` only: the caller says which ops have rules.
"""
