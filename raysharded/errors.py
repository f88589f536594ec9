"""The errors that users see. Each message names the cause and, where there is one, the remedy."""


class RayShardedError(Exception):
    """Base of every error that raysharded raises on purpose."""


class InputError(RayShardedError, ValueError):
    """A setting, checkpoint or prompt cannot be used as given."""


class SettingError(InputError):
    """With the name of the setting at fault, where it is one."""

    setting: str | None = None


class TooLongError(InputError):
    """The context cannot hold a prompt, or the answer that is asked for."""

    tokens: int | None = None
    """What the prompt needs, or a lower bound of that."""
    context: int | None = None


class TooLargeError(InputError):
    """A request is past a limit on its size."""


class UnknownModelError(InputError):
    """Neither the model nor a loaded adapter has that name."""


class StageError(RayShardedError, RuntimeError):
    """A stage raised, died or stopped answering."""


class RewardError(RayShardedError):
    """A reward function raised, or gave something other than numbers."""


def summary(error: BaseException) -> str:
    """Another library's exception as one line."""
    # Ray wraps a remote error in the text of its traceback.
    error = getattr(error, "cause", None) or error
    text = " ".join(str(error).split())
    return text[:400] or type(error).__name__
