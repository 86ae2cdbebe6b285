"""The README and the guides stay short, and each is followed by a test."""

import re
from pathlib import Path

import pytest

from tests.guides.conftest import page_of
from tests.guides.reader import shows
from tests.support import docs

GUIDES = sorted(f"docs/guides/{path.name}" for path in docs.ROOT.glob("docs/guides/*.md"))


def test_each_page_has_a_test_that_follows_it():
    files = set(Path(__file__).parent.glob("test_*.py")) - {Path(__file__)}
    assert sorted(map(page_of, files)) == ["README.md", *GUIDES]


@pytest.mark.parametrize("page", GUIDES)
def test_a_guide_fits_two_screens(page):
    text = (docs.ROOT / page).read_text()
    assert len(text.splitlines()) <= 90
    assert len(text.split()) <= 400


def test_the_readme_is_short_and_leads_to_every_page():
    text = (docs.ROOT / "README.md").read_text()
    assert len(text.split()) < 600
    pages = {path.relative_to(docs.ROOT).as_posix() for path in docs.ROOT.glob("docs/**/*.md")}
    assert pages <= set(re.findall(r"\]\(([^)#]*)", text))


def test_no_page_installs_it_by_a_name_that_is_not_on_pypi():
    for path in [docs.ROOT / "README.md", *docs.ROOT.glob("docs/**/*.md")]:
        assert not re.search(r"pip install ['\"]?preheat(?!\S* @)", path.read_text()), path


def test_what_a_page_shows_is_compared():
    assert shows("a  b 1.5 kB\n2 peers at x.", "a b 272 MB\n2 peers … x.\n")
    assert not shows("a b 1.5 kB\n1 peers at x.", "a b 272 MB\n2 peers … x.\n")
