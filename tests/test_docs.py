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


def test_the_reference_pages_are_current():
    subprocess.run([sys.executable, ROOT / "docs" / "generate.py", "--check"], check=True)


@EACH_PAGE
def test_links_lead_somewhere(page):
    text = re.sub(r"`[^`\n]*`", "", prose(page))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@EACH_PAGE
def test_only_public_names_are_taught(page):
    assert set(re.findall(r"\btm\.(\w+)", page.read_text())) <= {*tm.__all__, "__version__"}
    assert page.name == "CONTRIBUTING.md" or "from tokenmill." not in page.read_text()


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    paths = [str(page.relative_to(ROOT)) for page in PAGES if page.name != "README.md"]
    assert [path for path in paths if f"({path})" not in readme] == []


def test_every_known_fault_names_a_test_that_exists_or_a_reason():
    rows = re.findall(r"(?m)^\|.*\|(.*)\|$", (ROOT / "tests" / "faults.md").read_text())
    cells = [cell.strip() for cell in rows if cell.strip() not in ("Test", "---")]
    assert len(cells) > 100
    for cell in cells:
        named = re.findall(r"(tests/[\w/]+\.py)::(\w+)", cell)
        assert named or cell.lower().startswith("not applicable: "), cell
        for path, name in named:
            assert f"def {name}(" in (ROOT / path).read_text(), cell
