"""Every example in the docs: a page's `python` blocks and `lch-lens` commands run in order, in an empty folder.

Blocks marked `sh` need other machines or an install, and aren't run.
"""

import itertools
import re
import shlex
from pathlib import Path

import pandas as pd
import pytest

from lch_lens.cli import main

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(python|bash)\n(.*?)^```", re.MULTILINE | re.DOTALL)
CAPITALS = {"Paris": "France", "Rome": "Italy", "Tokyo": "Japan", "Cairo": "Egypt", "Lima": "Peru", "Oslo": "Norway"}


@pytest.fixture
def readers_files(tmp_path, monkeypatch):
    """The files that the pages suppose their reader has."""
    monkeypatch.chdir(tmp_path)
    pairs = list(itertools.product(CAPITALS, CAPITALS.values()))
    rows = [(f"{city} is in {country}.", int(CAPITALS[city] == country)) for city, country in pairs]
    pd.DataFrame(rows, columns=["statement", "label"]).to_csv("statements.csv", index=False)


@pytest.mark.hub
@pytest.mark.docs
@pytest.mark.usefixtures("readers_files")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text("utf-8"))], ids=lambda p: p.name
)
def test_examples(page):
    names = {"__name__": "example"}
    for language, code in BLOCK.findall(page.read_text("utf-8")):
        if language == "python":
            exec(compile(code, str(page), "exec"), names)
            continue
        for command in re.findall(r"lch-lens (.*)", code.replace("\\\n", " ")):
            assert main(shlex.split(command)) == 0, command
    names.clear()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    assert page.name == "README.md" or f"docs/{page.name}" in PAGES[0].read_text("utf-8")
