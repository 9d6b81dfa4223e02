"""Programs written against a release keep working: its names, arguments, defaults and flags are all still there.

`fixtures/released.json` holds them. Add a new release's to it, and never remove or change an entry. Where a later
release added to a name that has an entry, it gets a second one, as "name@release".
"""

import dataclasses
import inspect
import json
from pathlib import Path

import pytest

import lch_lens as lch
from tests.cli.parsers import parser_of

RELEASED = json.loads((Path(__file__).parent / "fixtures" / "released.json").read_text())


def without_release(name):
    return name.partition("@")[0]


CHANGED_DEFAULTS = {
    ("circuit", "--units"): "['neurons']",
    ("circuit", "--limit"): "None",
    ("circuits.Task", "separator"): "None",
    ("circuits.Circuit.to_mib", "by_rank"): "True",
    ("circuits.Graph.to_neuronpedia", "slug"): "None",
    **{(without_release(command), "--dtype"): "None" for command in RELEASED["commands"]},
}
"""Each of these has its upgrade step in docs/changelog.md."""


def parameters_of(function):
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(function).parameters.values()
    ]


def flags_of(command):
    """Return each argument of a subcommand, with its default, its choices, its count and whether it is required."""
    return {
        name: [repr(action.default), list(action.choices or []), action.nargs, action.required]
        for action in parser_of(without_release(command))._actions
        for name in action.option_strings or [action.dest]
    }


def find(name):
    thing = lch
    for part in without_release(name).split("."):
        thing = getattr(thing, part)
    return thing


@pytest.mark.parametrize("name", RELEASED["signatures"])
def test_a_released_call_still_binds_as_it_did(name):
    then, now = RELEASED["signatures"][name], parameters_of(find(name))
    then = [
        [argument, kind, CHANGED_DEFAULTS.get((without_release(name), argument), default)]
        for argument, kind, default in then
    ]
    positional = [each for each in then if each[1] == "POSITIONAL_OR_KEYWORD"]
    assert now[: len(positional)] == positional
    # What `**options` took may now be listed, or be left to the model under another name.
    assert [each for each in then if each not in now and each[0] != "options"] == []
    assert [each for each in now if each not in then and each[2] is None and "VAR" not in each[1]] == []


@pytest.mark.parametrize("name", RELEASED["attributes"])
def test_a_released_class_keeps_its_attributes(name):
    cls = find(name)
    fields = [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    assert set(RELEASED["attributes"][name]) <= {*dir(cls), *fields}


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_a_released_command_keeps_its_flags(command):
    then, now = RELEASED["commands"][command], flags_of(command)
    for flag, (default, choices, *rest) in then.items():
        assert [now[flag][0], *now[flag][2:]] == [
            CHANGED_DEFAULTS.get((without_release(command), flag), default),
            *rest,
        ], flag
        assert set(choices) <= set(now[flag][1]), flag
    assert [flag for flag, (*_, required) in now.items() if required and flag not in then] == []
