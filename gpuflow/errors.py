"""The one exception that commands turn into a message."""


class GpuflowError(Exception):
    """A problem that the user can fix. Its text names the cause, and is shown without a traceback."""

    def __init__(self, message: str, exit_status: int = 2) -> None:
        super().__init__(message)
        self.exit_status = exit_status
