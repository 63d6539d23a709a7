"""The error that the command reports in one line, without a traceback."""


class InputError(ValueError):
    """Something that the user named cannot be used. The message has the fix."""
