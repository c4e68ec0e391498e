"""What was released keeps its names, parameters and flags. `formats/surface.json` only grows."""

import json
import pathlib

import numpy as np
import pytest
import surface

import dethost
from dethost.testing import FakeBuilder

RELEASED = json.loads((pathlib.Path(__file__).parent / "formats" / "surface.json").read_text())
FLAGS = {name: flag for name, flag in RELEASED.items() if not name.startswith("dethost.")}


def breaks(released, now):
    """Lists the ways in which a call that fitted `released` could fail or change with `now`."""
    found = []
    places = {name: place for place, (name, _, _) in enumerate(now)}
    for place, (name, kind, default) in enumerate(released):
        if name not in places:
            found.append(f"{name} is gone")
            continue
        _, kind_now, default_now = now[places[name]]
        if kind != "KEYWORD_ONLY" and (kind_now, places[name]) != (kind, place):
            found.append(f"{name} has moved")
        if default not in (None, default_now):
            found.append(f"{name} has another default")
    old = {name for name, _, _ in released}
    required = [name for name, kind, default in now if default is None and "VAR" not in kind]
    return found + [f"{name} is required" for name in required if name not in old]


def test_every_released_name_takes_its_released_calls():
    now = surface.names()
    found = {
        name: breaks(released, now[name]) if name in now else ["it is gone"]
        for name, released in RELEASED.items()
        if name not in FLAGS
    }
    assert {name: problems for name, problems in found.items() if problems} == {}


@pytest.mark.parametrize(
    ("changed", "problem"),
    [
        (lambda a, b=1, *, c=2, d=3: 0, None),
        (lambda a, b=1: 0, "c is gone"),
        (lambda a, *, b=1, c=2: 0, "b has moved"),
        (lambda a, b=1, *, c=3: 0, "c has another default"),
        (lambda a, b=1, *, c=2, d: 0, "d is required"),
    ],
)
def test_the_comparison_tells_a_break_from_an_addition(changed, problem):
    released = surface.parameters(lambda a, b=1, *, c=2: 0)
    assert breaks(released, surface.parameters(changed)) == ([problem] if problem else [])


def test_every_released_flag_is_taken_as_it_was():
    now = surface.flags()
    for name, flag in FLAGS.items():
        assert {**now[name], "choices": None} == {**flag, "choices": None}, name
        assert set(flag["choices"] or ()) <= set(now[name]["choices"] or ()), name
    assert [name for name, flag in now.items() if flag["required"] and name not in FLAGS] == []


def test_the_released_attributes_of_instances():
    loader = dethost.Loader(dethost.ArraySource(np.arange(8)), global_batch_size=4, seed=0)
    assert (len(loader.source), loader.plan.num_steps, loader.iterate().wait_seconds) == (
        8,
        None,
        0,
    )
    assert FakeBuilder({"train": 3}).info.splits["train"].num_examples == 3
