"""The `raysharded` command. Results go to stdout, everything else to stderr."""

from __future__ import annotations

import gc
import logging
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

from raysharded.cli.parser import build_parser
from raysharded.cluster import signals
from raysharded.errors import InputError, RayShardedError
from raysharded.terminal import printable


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "" if record.levelno < logging.WARNING else f"{record.levelname.lower()}: "
        # Looked up each time: a progress bar swaps the stream to keep itself below the text.
        print(prefix + printable(self.format(record)), file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    gc.set_threshold(50_000)  # The default spends an eighth of the imports on collecting.
    log = logging.getLogger("raysharded")
    log.handlers, log.propagate = [_Stderr()], False
    log.setLevel(logging.INFO)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    argv = sys.argv[1:] if argv is None else argv
    # SIGTERM is how a server is meant to end.
    signals.install(sigterm_code=0 if "serve" in argv[:1] else 128 + signal.SIGTERM)
    try:
        _run(argv)
    except RayShardedError as error:
        log.error("%s", error)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except OSError as error:
        # Python would fail once more, flushing stdout as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        if isinstance(error, BrokenPipeError):
            return 128 + signal.SIGPIPE
        log.error("%s", error)
        return 1
    return 0


def _run(argv: Sequence[str]) -> None:
    arguments = build_parser().parse_args(argv)
    # Imported late, so that --help and a mistyped flag do not wait for torch.
    with signals.exiting_at_once():
        command = import_module(f"raysharded.cli.{arguments.command}")
    try:
        command.run(arguments)
    except (Exception, SystemExit):
        signals.check()  # Ray turns an exit that is raised in its calls into errors of its own.
        raise
    sys.stdout.flush()
