"""The `dethost` command."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import NoReturn, TextIO

from dethost.cli import demo_command, index_command, locate_command, plan_command, verify_command
from dethost.errors import Error

_COMMANDS = {
    "demo": demo_command,
    "plan": plan_command,
    "verify": verify_command,
    "locate": locate_command,
    "index": index_command,
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}\nSee `{self.prog} --help`.\n")

    def exit(self, status: int = 0, message: str | None = None) -> NoReturn:
        sys.stdout.flush()  # The text of --help or --version, while `main` can report a failure.
        super().exit(status, message)


def _parser() -> _Parser:
    parser = _Parser(prog="dethost", description="Deterministic multi-host data loading for JAX.")
    parser.add_argument(
        "--version", action="version", version=f"dethost {sys.modules['dethost'].__version__}"
    )
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        module.add_arguments(
            commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0 if all holds, 1 if a check failed, and 2 if the command could not do its work."""
    name = "dethost"
    try:
        if sys.stdout is None:
            raise OSError("The standard output is closed")
        options = _parser().parse_args(argv)
        name = f"dethost {options.command}"
        status: int = _COMMANDS[options.command].run(options)
        sys.stdout.flush()
    except Error as error:
        return _fail(name, str(error))
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # As in `dethost locate ... | head`.
        _finish(sys.stdout)
        return 141
    except OSError as error:  # As on a full disk.
        return _fail(name, f"Reading or writing failed, so the output is not complete: {error}.")
    return status


def _fail(name: str, message: str) -> int:
    _finish(sys.stdout)
    _finish(sys.stderr, f"{name}: error: {' '.join(message.split())}\n")
    return 2


def _finish(stream: TextIO | None, text: str = "") -> None:
    """Writes the last of a stream, or drops it, lest Python try again at exit and fail there."""
    if stream is None:
        return
    try:
        print(text, end="", file=stream, flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
