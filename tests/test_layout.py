"""The source stays easy to find one's way in, and `architecture.md` names only files that exist."""

import re
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parent.parent
MODULES = [path for package in ("lch_lens", "benchmarks") for path in (ROOT / package).rglob("*.py")]


def test_no_folder_has_more_than_15_modules():
    sizes = Counter(path.parent for path in MODULES)
    assert {folder: size for folder, size in sizes.items() if size > 15} == {}


def test_no_two_modules_share_a_name():
    names = Counter(path.name for path in MODULES if not path.name.startswith("__"))
    assert [name for name, count in names.items() if count > 1] == []


def test_the_architecture_page_names_real_files():
    named = re.findall(r"`([\w/]+(?:\.py|/))`", (ROOT / "docs" / "architecture.md").read_text("utf-8"))
    files = [path.as_posix() for path in [*MODULES, *(ROOT / "tests").rglob("*.py"), *ROOT.glob("lch_lens/**/*.js")]]
    assert len(named) > 50
    assert [name for name in named if not any(f"/{name}" in file for file in files)] == []
