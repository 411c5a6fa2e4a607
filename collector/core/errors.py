"""The errors that jobacct raises. Each message is one line that names the cause and the fix."""


class JobacctError(Exception):
    """A failure of jobacct's own. The command line prints it and exits with `exit_status`.

    Give the fix apart from the cause wherever a caller may show only one of them.
    """

    exit_status = 125

    def __init__(self, cause: str, fix: str | None = None) -> None:
        super().__init__(f"{cause}; {fix}" if fix else cause)
        self.cause, self.fix = cause, fix


class InputError(JobacctError, ValueError):
    """An option, file or record that cannot be accepted."""


class UnavailableError(JobacctError):
    """The host, or the caller's privileges, do not allow what was asked."""


class CommandError(JobacctError):
    """The job's command could not be started: status 127 if it was not found, otherwise 126."""

    def __init__(self, message: str, exit_status: int) -> None:
        super().__init__(message)
        self.exit_status = exit_status


def describe_fault(error: Exception) -> str:
    return str(error) if isinstance(error, JobacctError) else f"{type(error).__name__}: {error}"
