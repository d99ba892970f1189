"""The `mantlet` command. Each subcommand is the function of its name in the module of its name."""

import gc
import logging
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from cyclopts import App, CycloptsError, Parameter

from mantlet import __version__
from mantlet.cli.common import printable
from mantlet.errors import CheckError, InputError
from mantlet.progress import log

COMMANDS = (
    "demo",
    "harden",
    "inspect",
    "predict",
    "train",
    "explain",
    "evaluate",
    "guard",
    "compile",
    "leakage",
    "cpa",
    "tvla",
)
CHECK_FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130


def main() -> NoReturn:
    # A terminated run unwinds as Ctrl-C does, so that it removes its scratch files.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Sweeping PyTorch's objects, as they load and again at exit, costs each command 0.4 s.
    gc.set_threshold(200_000)
    status = run(sys.argv[1:])
    gc.freeze()
    sys.exit(status)


def run(arguments: Sequence[str]) -> int:
    """Runs one command line and returns its exit status."""
    handler, level = _StderrHandler(), log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        command, bound, _ = _app().parse_args(arguments, print_error=False, exit_on_error=False)
        status = command(*bound.args, **bound.kwargs) or 0
        sys.stdout.flush()
        return status
    except CycloptsError as error:
        error.verbose = False
        return _fail(f"{error} (see --help)", BAD_INPUT)
    except InputError as error:
        return _fail(error, BAD_INPUT)
    except CheckError as error:
        return _fail(error, CHECK_FAILED)
    except BrokenPipeError:
        # The reader has gone, as `head` does. Python would complain again when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except OSError as error:
        return _fail(f"{error.filename}: {error.strerror}" if error.filename else error, BAD_INPUT)
    except MemoryError:
        return _fail("this job needs more memory than the machine has", BAD_INPUT)
    except KeyboardInterrupt:
        return _fail("interrupted; earlier results are unchanged", INTERRUPTED)
    finally:
        log.removeHandler(handler)
        log.setLevel(level)


def _app() -> App:
    app = App(
        name="mantlet",
        help="Harden a small neural network against adversarial inputs and power analysis.",
        version=__version__,
        help_format="plaintext",
        default_parameter=Parameter(negative=()),
    )
    for place, name in enumerate(COMMANDS):
        app.command(getattr(import_module(f"{__name__}.{name}"), name), sort_key=place)
    return app


def _fail(message: object, status: int) -> int:
    log.error("%s", message)
    return status


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        kind = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        lines = (kind + record.getMessage()).rstrip().split("\n")
        print(*map(printable, lines), sep="\n", file=sys.stderr, flush=True)
