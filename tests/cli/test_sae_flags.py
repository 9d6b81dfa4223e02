"""`--sae` and `evaluate-sae` give what Python gives. A release is served by a mock, and nothing is downloaded."""

from functools import cache
from unittest import mock

import pytest
from sae_lens import SAE

import lch_lens as lch
from lch_lens import circuits
from lch_lens.cli import main
from lch_lens.models.pretrained.loading import load_model
from tests import zoo
from tests.sae import corpus
from tests.sae.dictionaries import random_sae

pytestmark = pytest.mark.filterwarnings("ignore")
RELEASE = "someone/saes:layer/2"
PROMPT = "the cat sat on"


@cache
def model():
    return load_model(zoo.checkpoint("gpt2"), revision=None, device="cpu", dtype="float32")


def run(command, *words):
    with mock.patch("lch_lens.models.pretrained.loading.load_model", return_value=model()):
        return main([command, zoo.checkpoint("gpt2"), *map(str, words), "--device", "cpu"])


@pytest.fixture
def saes(tmp_path, monkeypatch):
    """An SAE of layer 1 in the folder "sae", and one of layer 2 in `RELEASE`."""
    monkeypatch.chdir(tmp_path)
    saved, released = (random_sae("standard", "hook_mlp_out", layer, seed=layer).cpu() for layer in (1, 2))
    saved.save_model("sae")
    monkeypatch.setattr(SAE, "from_pretrained", lambda *name: {("someone/saes", "layer/2"): released}[name])
    (tmp_path / "texts.txt").write_text("\n".join(corpus.texts(6)))
    return saved, released


def test_evaluate_sae_prints_each_report(saes, capsys):
    assert run("evaluate-sae", "texts.txt", "--sae", "sae", "--sae", RELEASE, "--limit", 4) == 0
    first, second = (lch.sae.evaluate(sae, model(), corpus.texts(4)) for sae in saes)
    assert capsys.readouterr().out == f"sae\n{first}\n\n{RELEASE}\n{second}\n"


def test_trace_aims_at_a_latent_of_the_last_sae_and_takes_the_others_as_units(saes):
    latent = int(lch.sae.encode(saes[1], model(), PROMPT).dense()[-1].argmax())
    words = ["--sae", "sae", "--sae", RELEASE, "--target", f"latent:{latent}", "--units", "heads", "--size", 5]
    words += ["--reference", "texts.txt", "--save-reference", "means.safetensors", "--save", "graph", "--no-check"]
    assert run("trace", PROMPT, *words) == 0
    options = {"target": (saes[1], latent), "units": ["heads", saes[0]], "size": 5, "check": False}
    expected = circuits.trace(model(), PROMPT, reference=corpus.texts(6), **options).nodes
    nodes = circuits.Graph.load("graph").nodes
    assert nodes[["kind", "layer", "index"]].equals(expected[["kind", "layer", "index"]])
    assert nodes["effect"].tolist() == pytest.approx(expected["effect"].tolist(), abs=1e-5)


@pytest.mark.usefixtures("few_steps")
def test_circuit_takes_saes_in_the_place_of_its_default_units(saes, tmp_path):
    words = [PROMPT, "the dog ran on", "--toward", " a", "--versus", " the", "--size", 3, "--reference", "texts.txt"]
    assert run("circuit", *words, "--sae", "sae", "--save", "circuit", "--html", "page.html") == 0
    task = circuits.Task(PROMPT, "the dog ran on", " a", " the")
    expected = circuits.find(model(), task, units=saes[0], size=3, reference=corpus.texts(6)).to_frame()[
        ["kind", "layer", "index"]
    ]
    assert circuits.Circuit.load("circuit", saes=saes[0]).to_frame()[["kind", "layer", "index"]].equals(expected)
    assert set(expected["kind"]) <= {"latents", "error"}


@pytest.mark.usefixtures("saes")
@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--target latent:3", "Name that with --sae"),
        ("--sae .", "isn't an SAE's folder"),
        ("--sae someone/saes:other", "couldn't fetch 'other'"),
        ("--sae gpt2-small-res:blocks.8.hook_resid_pre", "The nearest are ['gpt2-small-res-jb'"),
        ("--sae gpt2-small-res-jb:blocks.8.resid_pre", "nearest ids are ['blocks.8.hook_resid_pre'"),
    ],
)
def test_a_wrong_sae_is_refused_before_the_model_is_loaded(words, message, capsys):
    assert main(["trace", "no model", PROMPT, *words.split()]) == 1
    assert message in capsys.readouterr().err


def test_a_name_that_is_neither_a_folder_nor_a_release_is_a_misuse(capsys):
    with pytest.raises(SystemExit):
        main(["evaluate-sae", "no model", "texts.txt", "--sae", "missing"])
    assert "'missing' is no folder, and no RELEASE:ID" in capsys.readouterr().err
