"""Every example in the docs: a page's `python` blocks and `lch-lens` commands run in order, in an empty folder.

Blocks marked `sh` need other machines or an install, and aren't run. The one marked `py` needs the puzzle's files,
so it runs on a stand-in.
"""

import inspect
import itertools
import re
import shlex
from pathlib import Path

import pandas as pd
import pytest
from PIL import Image
from torch import nn

import lch_lens as lch
from lch_lens.cli import main
from tests.geometry import planted
from tests.sae import corpus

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
    for name, part in (("statements.csv", rows[:18]), ("other-statements.csv", rows[18:])):
        pd.DataFrame(part, columns=["statement", "label"]).to_csv(name, index=False)
    lch.circuits.Task.example()[:8].to_frame().set_axis(["clean", "corrupted", "correct", "incorrect"], axis=1).to_csv(
        "pairs.csv"
    )
    Path("texts.txt").write_text("\n".join(corpus.texts()))
    Image.open(next(corpus.image_folder(Path("images"), count=6).glob("*/*"))).save("photo.jpg")


@pytest.mark.hub
@pytest.mark.docs
@pytest.mark.usefixtures("readers_files", "signal_handlers")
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


def test_the_puzzles_example_on_a_planted_network(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (code,) = re.findall(r"```py\n(.*?)```", (ROOT / "docs" / "nonlinear-features.md").read_text("utf-8"), re.DOTALL)
    first, *tail = planted.network()
    head = nn.Sequential(first, *(nn.Identity() for _ in range(5)), *tail).eval()  # The puzzle's tail starts at "6".
    names = {"head": head, "train": planted.data(1500, 0), "test": planted.data(800, 1), "names": planted.NAMES}
    exec(code, {"lch": lch}, names)
    assert names["report"].table["verdict"].tolist() == ["linear", "nonlinear", "nonlinear", "absent"]
    assert "radial" in Path("report.html").read_text("utf-8")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    assert page.name == "README.md" or f"docs/{page.name}" in PAGES[0].read_text("utf-8")


@pytest.mark.parametrize(
    "module", [lch, lch.circuits, lch.sae, lch.probes, lch.geometry, lch.plots], ids=lambda m: m.__name__
)
def test_the_reference_is_the_public_surface(module):
    section = (ROOT / "docs" / "api.md").read_text("utf-8").split(f"## `{module.__name__}`\n")[1].split("\n## ")[0]
    listed = dict(re.findall(r"^\| `(\w+)\(?([^)`]*)", section, re.MULTILINE))
    assert set(listed) == {name for name in module.__all__ if not inspect.ismodule(getattr(module, name))}
    for name, arguments in listed.items():
        if arguments:
            assert ", ".join(inspect.signature(getattr(module, name)).parameters).startswith(arguments), name
