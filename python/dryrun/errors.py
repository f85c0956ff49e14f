"""Errors that dryrun raises itself."""


class SetupError(Exception):
    """The dry run cannot start or go on. The message is one line that says what to change."""


class RunAborted(BaseException):
    """A SetupError from inside the program, which must not catch it with `except Exception`."""


class StepLimitReached(SystemExit):
    """Ends the program after --steps, with no traceback and with status 0."""
