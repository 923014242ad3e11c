"""The `rwkv7` command. Each subcommand is a module with a `run(args)`, imported only once the arguments are good."""

import atexit
import gc
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from importlib import import_module
from typing import Any

from .arguments import build_parser


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    # Imports can swallow a KeyboardInterrupt.
    with handling(signal.SIGINT, signal.SIG_DFL), uncollected() if argv is None else nullcontext():
        from torch import OutOfMemoryError

        command = import_module(f".{args.command}", __name__)
    try:
        with handling(signal.SIGTERM, signal.default_int_handler):  # So that `kill` also tidies up.
            command.run(args)
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    except BrokenPipeError:  # The reader has left, as `head` does. Python would try to flush again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ImportError, OSError, OutOfMemoryError, ValueError) as error:
        print(f"rwkv7 {args.command}:", *str(error).split("\n"), file=sys.stderr)
        return 1
    return 0


@contextmanager
def uncollected() -> Iterator[None]:
    """Keeps the garbage collector off what is made inside. Searching the imports would cost seconds."""
    gc.disable()
    yield
    gc.freeze()
    gc.enable()
    atexit.register(gc.unfreeze)  # Otherwise Triton reports its frozen objects as leaks.


@contextmanager
def handling(number: signal.Signals, handler: Any) -> Iterator[None]:
    previous = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, previous)
