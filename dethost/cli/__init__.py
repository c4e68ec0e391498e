"""The `dethost` command.

Each subcommand is a module of this package with `add_arguments(parser)`, and `run(options)`, which
returns the exit status. The module's docstring is its help text.
"""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import NoReturn, TextIO

from dethost.cli import demo, index, locate, plan, verify
from dethost.errors import Error

_COMMANDS = {
    "demo": demo,
    "plan": plan,
    "verify": verify,
    "locate": locate,
    "index": index,
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}\nSee `{self.prog} --help`.\n")

    def exit(self, status: int = 0, message: str | None = None) -> NoReturn:
        sys.stdout.flush()  # The text of --help or --version, while `main` can report a failure.
        super().exit(status, message)


def _parser() -> _Parser:
    parser = _Parser(prog="dethost", description="Deterministic multi-host data loading for JAX.")
    version = sys.modules["dethost"].__version__
    parser.add_argument("--version", action="version", version=f"dethost {version}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        subparser = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(subparser)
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
        _flush_or_drop(sys.stdout)
        return 141
    except OSError as error:  # As on a full disk.
        return _fail(name, f"Reading or writing failed, so the output is not complete: {error}.")
    return status


def _fail(name: str, message: str) -> int:
    one_line = " ".join(message.split())
    _flush_or_drop(sys.stdout)
    _flush_or_drop(sys.stderr, f"{name}: error: {one_line}\n")
    return 2


def _flush_or_drop(stream: TextIO | None, text: str = "") -> None:
    """Writes the last of a stream, or drops it, so that Python does not fail on it at exit."""
    if stream is None:
        return
    try:
        print(text, end="", file=stream, flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
