"""The `dethost` command."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from dethost.cli import demo, index, locate, plan, verify
from dethost.errors import Error

_COMMANDS = {"demo": demo, "plan": plan, "verify": verify, "locate": locate, "index": index}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}\nSee `{self.prog} --help`.\n")


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0 if all holds, 1 if a check failed, and 2 for wrong usage or unreadable input."""
    parser = _Parser(prog="dethost", description="Deterministic multi-host data loading for JAX.")
    parser.add_argument(
        "--version", action="version", version=f"dethost {sys.modules['dethost'].__version__}"
    )
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        module.add_arguments(
            commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        )
    options = parser.parse_args(argv)
    try:
        status: int = _COMMANDS[options.command].run(options)
        sys.stdout.flush()
    except Error as error:
        print(f"dethost {options.command}: error: {' '.join(str(error).split())}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # As in `dethost locate ... | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return status
