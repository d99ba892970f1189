"""The failures that users are told about. Anything else is a bug."""

from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """Bad input: the message names the cause. The command line exits with status 2."""


class CheckError(RuntimeError):
    """A check failed and left nothing to return. The command line exits with status 1."""


def one_line(text: object, most: int = 200) -> str:
    """For a message: names come from strangers' files and end up in terminals."""
    shown = "".join(c if c.isprintable() else "?" for c in " ".join(str(text)[:4000].split()))
    return shown if len(shown) <= most else shown[: most - 3] + "..."


@contextmanager
def blaming(culprit: str) -> Iterator[None]:
    """Parsers and runtimes raise anything at all on a damaged file; all of it is bad input."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        cause = one_line(getattr(error, "strerror", None) or error, 400) or type(error).__name__
        raise InputError(f"{culprit}: {cause}") from error
