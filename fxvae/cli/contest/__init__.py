"""Measures several ways to run one model, for ``fxvae bench`` and ``fxvae check``.

Each ``contender`` lives in processes of its own, and reads its ``memory`` there. They take
``turns``, and the ``report`` shows what came of it. All of it imports torch.
"""
