"""What a release promised stays, and nothing becomes public by accident."""

import ast
import json
import subprocess
import sys
from pathlib import Path

import public_surface
import pytest
from public_surface import INTERNAL, frozen, lacking

import tokenmill as tm


@pytest.fixture(scope="module")
def surface():
    """From a process of its own, in which no test has registered an experiment."""
    code = "import json, public_surface; print(json.dumps(public_surface.surface()))"
    folder = Path(__file__).parent
    return json.loads(subprocess.check_output([sys.executable, "-c", code], cwd=folder))


def test_nothing_that_was_released_is_gone_or_changed(surface):
    assert lacking(frozen(), surface) == []


def test_all_that_is_public_is_listed(surface):
    assert lacking(surface, frozen()) == [], "make it private, or run tests/public_surface.py"


@pytest.mark.parametrize(
    ("later", "broken"),
    [
        (lambda a, b=1, *, c=2, new=3: None, False),
        (lambda a, b=1, new=3, *, c=2: None, False),
        (lambda a=0, b=1, *, c=2: None, False),
        (lambda a, b, *, c=2: None, True),
        (lambda a, new=3, b=1, *, c=2: None, True),
        (lambda a, *, b=1, c=2: None, True),
        (lambda a, b=1, *, c=5: None, True),
        (lambda a, b=1, *, renamed=2: None, True),
    ],
)
def test_a_break_is_told_from_an_addition(later, broken):
    released = {"f": public_surface.facts_of(lambda a, b=1, *, c=2: None)}
    assert bool(lacking(released, {"f": public_surface.facts_of(later)})) == broken


def test_the_internal_members_exist():
    for name in INTERNAL:
        owner, member = name.split(".")
        classes = public_surface.own_classes(getattr(tm, owner))
        assert any(member in public_surface.declared(each) for each in classes), name


def test_type_checkers_see_the_public_names():
    tree = ast.parse(Path(tm.__file__).with_suffix(".pyi").read_text())
    imports = [node for node in tree.body if isinstance(node, ast.ImportFrom)]
    seen = {alias.asname: node.module for node in imports for alias in node.names}
    assert seen == tm._HOMES
