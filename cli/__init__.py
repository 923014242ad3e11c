"""The `rwkv7` command. Each subcommand is a module with a `run(args)`, imported only once the arguments are good."""

import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

from .arguments import build_parser


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that `kill` also tidies up.
    try:
        import_module(f".{args.command}", __name__).run(args)
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    except BrokenPipeError:  # The reader has left, as `head` does. Python would try to flush again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (OSError, ValueError) as error:
        print(f"rwkv7 {args.command}:", *str(error).split("\n"), file=sys.stderr)
        return 1
    finally:
        signal.signal(signal.SIGTERM, previous)
    return 0
