"""The `mantlet` command. Each subcommand is the function of its name in the module of its name."""

import gc
import logging
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import NoReturn

from cyclopts import App, CycloptsError, Parameter

from mantlet import __version__, workers
from mantlet.errors import CheckError, InputError
from mantlet.progress import log
from mantlet.results import printable

COMMANDS = (
    "demo",
    "harden",
    "assess",
    "inspect",
    "predict",
    "train",
    "explain",
    "evaluate",
    "compare",
    "guard",
    "compile",
    "leakage",
    "cpa",
    "tvla",
)
SHARED = "train", "evaluate", "leakage"
"""Under torchrun, all workers run these. The first runs any other alone."""
CHECK_FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130


def main() -> NoReturn:
    # A terminated run unwinds as Ctrl-C does, so that it removes its scratch files.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Sweeping PyTorch's objects, as they load and again at exit, costs each command 0.4 s.
    gc.set_threshold(200_000)
    status = INTERRUPTED
    # Once one worker has exited with a status, torchrun terminates the others, done or not.
    with suppress(KeyboardInterrupt):
        status = run(sys.argv[1:])
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    gc.freeze()
    sys.exit(status)


def run(arguments: Sequence[str]) -> int:
    """Runs one command line and returns its exit status."""
    handler, level = _StderrHandler(), log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        with workers.together() as team:
            if team.size == 1 or (arguments and arguments[0] in SHARED):
                return _command(arguments)
            log.info("Workers share only %s: the first does this alone.", ", ".join(SHARED))
            return team.first(partial(workers.alone()(_command), arguments))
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
        if workers.is_under_torchrun():
            return _fail(f"torchrun was stopped, or {workers.LostWorker()}", INTERRUPTED)
        return _fail("interrupted; earlier results are unchanged", INTERRUPTED)
    finally:
        log.removeHandler(handler)
        log.setLevel(level)


def _command(arguments: Sequence[str]) -> int:
    try:
        command, bound, _ = _app().parse_args(arguments, print_error=False, exit_on_error=False)
    except CycloptsError as error:
        error.verbose = False
        raise InputError(f"{error} (see --help)") from None
    status = command(*bound.args, **bound.kwargs) or 0
    sys.stdout.flush()
    return status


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
