"""The one exception that commands turn into a message."""

from collections.abc import Iterable


class GpuflowError(Exception):
    """A problem that the user can fix. Its text names the cause, and is shown without a traceback."""

    def __init__(self, message: str, exit_status: int = 2) -> None:
        super().__init__(message)
        self.exit_status = exit_status


def describe(error: Exception, damage: Iterable[str] = ()) -> str:
    """For a view that must go on after any error. `damage` is what reading the run has warned of."""
    if isinstance(error, GpuflowError):
        return str(error)
    if first := min(damage, default=None):
        return f"The run cannot be read. {first}"
    return (
        f"gpuflow has a fault here ({type(error).__name__}: {str(error)[:200]}). It found nothing wrong with the run."
    )
