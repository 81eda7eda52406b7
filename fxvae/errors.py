"""The errors and the warning that fxvae raises."""


class FxvaeError(Exception):
    """The base of every error that fxvae raises."""


class OptionError(FxvaeError, ValueError):
    """An option has an unknown name, or a value that cannot be used."""


class MemoryLimitError(OptionError):
    """``memory_limit`` cannot be met. ``smallest`` is the least that can, in bytes."""

    def __init__(self, message: str, smallest: int = 0) -> None:
        super().__init__(message)
        self.smallest = smallest


class InputError(FxvaeError, ValueError):
    """A model, a file or a tensor is missing, damaged or of the wrong kind."""


class ArtifactError(InputError):
    """An exported folder is damaged, cannot be written, or holds no program for this use."""


class CaptureError(FxvaeError):
    """The function cannot be turned into a graph with fixed shapes."""


class UnsupportedOpError(FxvaeError):
    """An op cannot be split, and must be: for ``on_unsupported="error"``, or for 2³¹ elements."""


class PlanError(FxvaeError):
    """A plan failed its static check: a rule is wrong."""


class CompilerError(FxvaeError):
    """The compiler of a rank's graph is missing, or refused the graph."""


class GroupError(FxvaeError):
    """The process group is missing, or its ranks do not act together."""


class MismatchError(GroupError):
    """The ranks differ in their inputs, options, weights or plans, or in the order of calls."""


class MissingRankError(GroupError):
    """A rank did not come within ``timeout``, or died."""


class RankFailedError(GroupError):
    """Another rank raised an error, which the message repeats, or was interrupted.

    If that was a ``torch.OutOfMemoryError`` or a ``MemoryLimitError``, this is one too, so that all
    ranks can retry alike.
    """


class QueueFullError(FxvaeError):
    """A leader had no room for another request within ``timeout``."""


class FxvaeWarning(UserWarning):
    """A call costs more time or memory than it could, or rests on what cannot be checked."""
