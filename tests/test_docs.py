"""The manual agrees with the code and with itself."""

import re
import subprocess
import sys

import pytest
from guide_runner import ROOT

import tokenmill as tm

PAGES = [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/**/*.md"))]
EACH_PAGE = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return re.sub(r"(?ms)^```.*?^```$", "", page.read_text())


def anchors(page):
    titles = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def links(page):
    """The path and the anchor of each link within the project."""
    text = re.sub(r"`[^`\n]*`", "", prose(page))
    return re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text)


def test_the_reference_pages_are_current():
    subprocess.run([sys.executable, ROOT / "docs" / "generate.py", "--check"], check=True)


@EACH_PAGE
def test_links_lead_somewhere(page):
    for path, anchor in links(page):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@EACH_PAGE
def test_only_public_names_are_taught(page):
    assert set(re.findall(r"\btm\.(\w+)", page.read_text())) <= {*tm.__all__, "__version__"}
    assert page.name == "CONTRIBUTING.md" or "from tokenmill." not in page.read_text()


def test_every_page_is_in_the_readme_or_in_an_index_that_it_lists():
    def linked(page):
        return {(page.parent / path).resolve() for path, _ in links(page)}

    listed = linked(ROOT / "README.md")
    listed.update(*[linked(page) for page in listed if page.name == "README.md"])
    pages = {page.resolve() for page in [*PAGES, *ROOT.glob("docs/**/*.ipynb")]}
    assert pages - listed <= {(ROOT / "README.md").resolve()}


def test_the_limits_stand_in_one_place():
    found = [page for page in PAGES if any("limits" in title for title in anchors(page))]
    assert set(found) == {ROOT / "README.md", ROOT / "docs" / "reference" / "limits.md"}


def test_every_known_fault_names_a_test_that_exists_or_a_reason():
    rows = re.findall(r"(?m)^\|.*\|(.*)\|$", (ROOT / "tests" / "faults.md").read_text())
    cells = [cell.strip() for cell in rows if cell.strip() not in ("Test", "---")]
    assert len(cells) > 100
    for cell in cells:
        named = re.findall(r"(tests/[\w/]+\.py)::(\w+)", cell)
        assert named or cell.lower().startswith("not applicable: "), cell
        for path, name in named:
            assert f"def {name}(" in (ROOT / path).read_text(), cell
