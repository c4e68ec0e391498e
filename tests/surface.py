"""Describes the public names and the commands' flags. Run it to print them as JSON."""

import argparse
import dataclasses
import enum
import importlib
import inspect
import json
import pkgutil

from dethost import cli

MODULES = ["dethost", "dethost.checkpoint", "dethost.testing", "dethost.testing.strategies"]
# The reference gives these classes by a longer path.
PATHS = ["dethost.planning.mixing.MixturePlan", "dethost.sources.base.PackedSource"]
# The reference lists only these members of these classes.
SOURCE = [
    "__len__",
    "__getitem__",
    "__iter__",
    "select",
    "split",
    "shuffle",
    "group_by",
    "find",
    "filter",
    "map",
    "prepare",
    "pack",
]
BUILT_IN_SOURCE = [*SOURCE, "__getitems__", "identity", "example_bytes", "is_remote"]
MEMBERS = {
    "Plan": ["indices", "locate"],
    "MixturePlan": ["sources", "indices", "drawn", "locate"],
    "Mixture": ["sources", "weights", "source_key"],
    "Buckets": ["by_length", "sources"],
    "LoaderOptions": [],
    "Source": [*SOURCE, "identity", "example_bytes", "is_remote"],
    "FileSource": [*BUILT_IN_SOURCE, "input_of"],
    "PackedSource": [*BUILT_IN_SOURCE, "segments", "rows_of", "efficiency"],
    **dict.fromkeys(
        ["TfdsSource", "TokenSource", "ArraySource", "SequenceSource"], BUILT_IN_SOURCE
    ),
}
# dethost makes these, and users only receive them.
WITHOUT_CONSTRUCTOR = ["MixturePlan", "PackedSource"]
PROTOCOLS = ["__len__", "__iter__", "__next__", "__enter__", "__exit__"]


def parameters(function):
    """Returns each parameter's name, kind and default."""
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def of_class(kind):
    if issubclass(kind, enum.Enum):
        return {f".{member.name}={member.value!r}": [] for member in kind}
    if issubclass(kind, Exception):
        return {f" is a {base.__name__}": [] for base in kind.__mro__[1:]}
    own = [name for name in vars(kind) if not name.startswith("_") or name in PROTOCOLS]
    found = {"": [] if kind.__name__ in WITHOUT_CONSTRUCTOR else parameters(kind)}
    if dataclasses.is_dataclass(kind):
        found |= {f".{field.name}": [] for field in dataclasses.fields(kind)}
    for name in MEMBERS.get(kind.__name__, own):
        member = getattr(kind, name)
        is_callable = inspect.isfunction(member) or inspect.ismethod(member)
        found[f".{name}"] = parameters(member) if is_callable else []
    return found


def names():
    errors = importlib.import_module("dethost.errors")
    public = {
        f"dethost.errors.{n}": kind for n, kind in inspect.getmembers(errors, inspect.isclass)
    }
    for module in map(importlib.import_module, MODULES):
        public |= {f"{module.__name__}.{name}": getattr(module, name) for name in module.__all__}
    public |= {path: pkgutil.resolve_name(path) for path in PATHS}
    found = {}
    for name, value in public.items():
        own = of_class(value) if inspect.isclass(value) else {"": parameters(value)}
        found |= {name + suffix: described for suffix, described in own.items()}
    return found


def flags():
    found = {}
    for command, module in cli._COMMANDS.items():
        module.add_arguments(parser := argparse.ArgumentParser())
        for action in parser._actions:
            for flag in action.option_strings or [action.dest]:
                found[f"{command} {flag}"] = {
                    "nargs": action.nargs,
                    "default": action.default,
                    "required": action.required,
                    "choices": action.choices and list(action.choices),
                }
    return found


if __name__ == "__main__":
    entries = {**names(), **flags()}.items()
    print("{", ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in entries), "}", sep="\n")
