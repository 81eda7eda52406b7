"""Runs a command's ``job`` on its ``ranks``, through ``fxvae.parallelize``.

Usually the command's process is the controller of workers, or one of torchrun's ranks. The
``launcher`` is for a job that needs new processes which all call.
"""
