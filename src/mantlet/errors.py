"""The failures that users are told about. Anything else is a bug."""


class InputError(ValueError):
    """Bad input: the message names the cause. The command line exits with status 2."""


class CheckError(RuntimeError):
    """A check failed and left nothing to return. The command line exits with status 1."""
