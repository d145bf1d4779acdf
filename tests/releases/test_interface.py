"""Programs and scripts that were written against the first release must keep working. Add; never take away."""

import json

import pytest

from tests.releases import FIXTURES, interface

RELEASED = json.loads((FIXTURES / "interface-1.json").read_text())


def still_takes(old, new):
    """Whether each call that suits the arguments ``old`` means the same with the arguments ``new``."""
    old, new = old or [], new or []

    def positional(arguments):
        return arguments[: next((n for n, one in enumerate(arguments) if one.startswith("*")), None)]

    return (
        set(old) - {"*"} <= set(new)
        and positional(new)[: len(positional(old))] == positional(old)
        and all("=" in one or one.startswith("*") for one in new if one not in old)
    )


def test_the_public_names_and_arguments_stay():
    now = interface.described()
    assert sorted(RELEASED.keys() - now.keys()) == []
    assert {name: (old, now[name]) for name, old in RELEASED.items() if not still_takes(old, now[name])} == {}


@pytest.mark.parametrize(
    ("new", "is_compatible"),
    [
        ("a b=1 * c=2 d=3", True),
        ("a b=1 e=0 * c=2 f=0 d=3 **more", True),
        ("a * c=2 d=3", False),
        ("x b=1 * c=2 d=3", False),
        ("a e=0 b=1 * c=2 d=3", False),
        ("a * b=1 c=2 d=3", False),
        ("a / b=1 * c=2 d=3", False),
        ("a b=1 * d=3 c=2", True),
        ("a b=1 * c=5 d=3", False),
        ("a b=1 * c=2 d=3 e", False),
    ],
)
def test_only_additions_are_compatible(new, is_compatible):
    assert still_takes(["a", "b=1", "*", "c=2", "d=3"], new.split()) == is_compatible
