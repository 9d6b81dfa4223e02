"""Every example in the docs: a page's `python` blocks and `lch-lens` commands run in order, in an empty folder.

Blocks marked `sh` need other machines or an install, and aren't run. The one marked `py` needs the puzzle's files,
so it runs on a stand-in.
"""

import doctest
import inspect
import itertools
import json
import re
import shlex
from pathlib import Path

import pandas as pd
import pytest
import transformers
from PIL import Image
from torch import nn

import lch_lens as lch
from lch_lens.cli import main
from tests import zoo
from tests.geometry import planted
from tests.sae import corpus

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
INDEX = (ROOT / "docs" / "index.md").read_text("utf-8")
MODULES = [lch, lch.circuits, lch.sae, lch.probes, lch.geometry, lch.plots]
BLOCK = re.compile(r"^```(python|bash)\n(.*?)^```", re.MULTILINE | re.DOTALL)
CAPITALS = {"Paris": "France", "Rome": "Italy", "Tokyo": "Japan", "Cairo": "Egypt", "Lima": "Peru", "Oslo": "Norway"}


def assert_pages_are_small():
    """Every page that the examples wrote in this folder is under 1 MB."""
    sizes = {path.name: path.stat().st_size for path in Path().glob("*.html")}
    assert {name: size for name, size in sizes.items() if size >= 1e6} == {}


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
@pytest.mark.usefixtures("readers_files", "signal_handlers")
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=pytest.mark.large if page.name == "an-neuron.md" else pytest.mark.docs, id=page.name)
        for page in PAGES
        if BLOCK.search(page.read_text("utf-8"))
    ],
)
def test_examples(page, monkeypatch):
    names = {"__name__": "example"}
    for language, code in BLOCK.findall(page.read_text("utf-8")):
        if language == "python":
            exec(compile(code, str(page), "exec"), names)
            continue
        for command in re.findall(r"lch-lens (.*)", code.replace("\\\n", " ")):
            with monkeypatch.context() as patch:  # No figure of a command is asserted, so a short run is enough.
                patch.setattr("lch_lens.reference.sampled_texts._N_TEXTS", 8)
                patch.setattr("lch_lens.circuits.fitting.fitter._MOST_STEPS", 10)
                assert main(shlex.split(command.replace("--limit 128", "--limit 12"))) == 0, command
    names.clear()
    assert_pages_are_small()


@pytest.mark.hub
@pytest.mark.docs
@pytest.mark.parametrize("notebook", sorted((ROOT / "docs").rglob("*.ipynb")), ids=lambda path: path.name)
def test_notebooks(notebook, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cells, names = json.loads(notebook.read_bytes())["cells"], {"__name__": "example"}
    for cell in cells:
        if cell["cell_type"] == "code":
            exec(compile("".join(cell["source"]), str(notebook), "exec"), names)
    assert f"/{notebook.name})" in INDEX
    assert_pages_are_small()


def public_callables():
    """Yield each public function and class, and each method that users call."""
    things = (getattr(module, name) for module in MODULES for name in module.__all__)
    for thing in dict.fromkeys(thing for thing in things if callable(thing)):
        yield thing
        if inspect.isclass(thing) and thing is not lch.CentroidModel:  # SAELens calls its methods.
            own = (getattr(thing, name) for name in vars(thing) if not name.startswith("_"))
            yield from (
                each for each in own if callable(each) and getattr(each, "__module__", "").startswith("lch_lens")
            )


@pytest.mark.parametrize(
    "thing",
    [each for each in public_callables() if not inspect.isclass(each) or "Args:" in each.__doc__],
    ids=lambda each: each.__qualname__,
)
def test_help_has_every_argument_the_result_and_an_example(thing):
    text, signature = inspect.getdoc(thing), inspect.signature(thing)
    assert re.findall(r"^    \**(\w+): ", text.partition("Args:")[2].partition("\n\n")[0], re.MULTILINE) == [
        name for name in signature.parameters if name != "self"
    ]
    if "." not in thing.__qualname__:
        assert ">>> " in text
        assert "Returns:" in text or inspect.isclass(thing) or signature.return_annotation == "None"


@pytest.mark.hub
@pytest.mark.docs
@pytest.mark.filterwarnings("ignore")
@pytest.mark.usefixtures("readers_files", "few_steps")
def test_the_docstrings_examples():
    """They run on a model with GPT-2's layers, heads and tokenizer, and little width."""
    from transformer_lens.model_bridge import TransformerBridge

    zoo.randomised(transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=24, n_positions=64))).save_pretrained(
        "narrow"
    )
    transformers.AutoTokenizer.from_pretrained("gpt2").save_pretrained("narrow")
    model, rows, task = (
        TransformerBridge.boot_transformers("narrow"),
        zoo.noise(400, 6),
        lch.circuits.Task.example()[:8],
    )
    net = zoo.randomised(nn.Sequential(nn.Linear(6, 8), nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 1)))
    labels, circuit = rows[:, :2].norm(dim=1) < 1.2, lch.circuits.find(model, task, 3)
    sae = lch.train_sae(model, "texts.txt", lch.Span.mlp(6), d_sae=16, k=4, training_tokens=2000)
    codes = lch.sae.encode(sae, model, Path("statements.csv"))
    names = {
        "lch": lch,
        "Path": Path,
        "model": model,
        "net": net,
        "rows": rows,
        "labels": labels,
        "task": task,
        "sae": sae,
    }
    names |= {
        "codes": codes,
        "latent": int(codes.frequencies.argmax()),
        "circuit": circuit,
        "graph": lch.circuits.trace(model, "The keys", size=2, reference=["The cat sat"], check=False),
        "explanation": circuit.explain(model, task),
        "sweep": lch.neuron_attribution(model, "The keys", keep="position"),
        "store": lch.extract(model, ["The cat sat"], lch.Span.mlp(6), "kept"),
        "table": lch.probes.compare(model, "statements.csv", ["other-statements.csv"], 4),
        "saliency": lch.saliency_maps(model, "The keys", n_samples=2),
        "tail": lch.geometry.Tail(net, "1", rows, ["basin"]),
        "report": lch.geometry.find_nonlinear_features(net, "1", rows, {"basin": labels}),
        "vision_model": transformers.AutoModel.from_pretrained(zoo.checkpoint("vit")).eval(),
    }
    for thing in public_callables():
        code = "".join(example.source for example in doctest.DocTestParser().get_examples(inspect.getdoc(thing)))
        exec(compile(code, thing.__qualname__, "exec"), dict(names))
    assert_pages_are_small()


def test_the_puzzles_example_on_a_planted_network(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (code,) = re.findall(
        r"```py\n(.*?)```", (ROOT / "docs" / "guides" / "nonlinear-features.md").read_text("utf-8"), re.DOTALL
    )
    first, *tail = planted.network()
    head = nn.Sequential(first, *(nn.Identity() for _ in range(5)), *tail).eval()  # The puzzle's tail starts at "6".
    names = {"head": head, "train": planted.data(1500, 0), "test": planted.data(800, 1), "names": planted.NAMES}
    exec(code, {"lch": lch}, names)
    assert names["report"].table["verdict"].tolist() == ["linear", "nonlinear", "nonlinear", "absent"]
    assert "radial" in Path("report.html").read_text("utf-8")
    assert_pages_are_small()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    assert page.name in ("README.md", "index.md") or f"]({page.relative_to(ROOT / 'docs').as_posix()})" in INDEX


@pytest.mark.parametrize("module", MODULES, ids=lambda module: module.__name__)
def test_the_reference_is_the_public_surface(module):
    section = (
        (ROOT / "docs" / "reference" / "api.md")
        .read_text("utf-8")
        .split(f"## `{module.__name__}`\n")[1]
        .split("\n## ")[0]
    )
    listed = dict(re.findall(r"^\| `(\w+)\(?([^)`]*)", section, re.MULTILINE))
    assert set(listed) == {name for name in module.__all__ if not inspect.ismodule(getattr(module, name))}
    for name, arguments in listed.items():
        if arguments:
            assert ", ".join(inspect.signature(getattr(module, name)).parameters).startswith(arguments), name
