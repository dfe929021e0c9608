"""The API reference is complete, and equals what the docstrings give."""

import re

import pytest

from publish.api_reference import (
    API_PAGE,
    PUBLIC_MODULES,
    generate_api_reference,
    list_parameters,
    list_public_members,
    list_public_objects,
)
from tests.support.docs import ROOT


def find_undocumented(name, value):
    docstring = value.__doc__ or ""
    if not docstring or docstring.startswith(f"{name}("):  # a dataclass's generated one
        return [name]
    described = re.findall(r"\w+", " ".join(re.findall(r"^ +([\w*, ]+):", docstring, re.MULTILINE)))
    described += re.findall(r"`\**(\w+)`", docstring)
    return [f"{name}({p.name})" for p in list_parameters(value) if p.name not in described]


@pytest.mark.parametrize("module_name", PUBLIC_MODULES)
def test_public_objects_and_their_parameters_are_documented(module_name):
    objects = dict(list_public_objects(module_name))
    assert objects
    for name, value in list(objects.items()):
        objects |= {f"{name}.{key}": member for key, member in list_public_members(value)}
    assert [gap for item in objects.items() for gap in find_undocumented(*item)] == []


def test_committed_reference_is_current():
    assert (ROOT / API_PAGE).read_text("utf-8") == generate_api_reference(), "run `nox -s publish`"
