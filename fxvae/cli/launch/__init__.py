"""Runs a command's ``job`` on its ``ranks``, through ``fxvae.parallelize``.

Usually the command's process is the controller of workers, or one of torchrun's ranks. The
``launcher`` is for work that needs processes of its own. ``calls`` and ``comparison`` split, time
and judge a call, for ``--check`` as for ``fxvae bench`` and ``fxvae check``.
"""
