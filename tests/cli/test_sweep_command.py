import io
import subprocess
import sys

import pandas as pd
import pytest
import torch

import lch_lens as lch
from lch_lens import Span
from lch_lens.cli import arguments, main
from tests import zoo


def sweep(*words):
    return main(["sweep", zoo.checkpoint("gpt2"), *map(str, words)])


def test_help_loads_nothing_heavy():
    script = "from lch_lens.cli import main; main(['--help'])"
    done = subprocess.run([sys.executable, "-X", "importtime", "-c", script], capture_output=True, text=True)
    assert "sweep" in done.stdout
    assert not {"torch", "numpy", "pandas"} & {line.split("|")[-1].strip() for line in done.stderr.splitlines()}


@pytest.mark.parametrize(
    ("words", "options"),
    [
        (["--layers", 1, -1], {"layers": [1, 2]}),
        (["--toward", " an", "--versus", " a", "--pos", 1], {"toward": " an", "versus": " a", "pos": 1}),
        (["--span", "blocks:0-1", "--radius", 0], {"span": Span.blocks(0, 1), "radius": 0}),
    ],
)
def test_it_prints_and_writes_what_the_function_gives(words, options, tmp_path, capsys):
    assert (
        sweep(
            "a cat sat", "--prepend-bos", "--top", 3, "--csv", tmp_path / "a.csv", "--save", tmp_path / "a.st", *words
        )
        == 0
    )
    printed = [line.split()[:2] for line in capsys.readouterr().out.splitlines()[-3:]]
    expected = lch.neuron_attribution(zoo.shared("lens", "gpt2", torch.float32), "a cat sat", **options).top(3)
    assert printed == expected[["layer", "neuron"]].astype(str).to_numpy().tolist()
    for table in (pd.read_csv(tmp_path / "a.csv"), lch.Attribution.load(tmp_path / "a.st").top(3)):
        assert table["score"][:3].tolist() == pytest.approx(expected["score"].tolist(), rel=1e-4)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["a cat", "--toward", " a cat"], "2 tokens"),
        (["a" + " cat" * 20], "context of 16"),
        (["a cat", "--layers", 7], "3 layers"),
        (["a cat", "--device", "abacus"], "abacus"),
        ([], "prompts or --data"),
        (["--data", "missing.csv"], "no file"),
    ],
)
def test_a_mistake_is_one_message(words, message, capsys):
    assert sweep(*words) == 1
    assert message in capsys.readouterr().err.splitlines()[-1]


def test_a_bad_output_path_is_met_before_the_work(capsys):
    with pytest.raises(SystemExit):
        main(["sweep", "no model is loaded", "a cat", "--csv", "missing/a.csv"])
    assert "folder that exists" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "span"),
    [
        ("mlp:-1", Span.mlp(-1)),
        ("blocks:4-8", Span.blocks(4, 8)),
        ("blocks:-3:-1", Span.blocks(-3, -1)),
        ("layers.6..layers.8", Span("layers.6", "layers.8")),
        ("..encoder.stages.1", Span(end="encoder.stages.1")),
        ("..", Span()),
    ],
)
def test_spans(text, span):
    assert arguments.span(text) == span


def test_a_file_is_neither_a_prompt_nor_overwritten(tmp_path, capsys):
    (file := tmp_path / "a.csv").write_text("text\na cat\n")
    for words, message in [
        ([file], "--data"),
        (["--data", file, "--csv", file], "overwrite"),
        (["a cat", "--csv", tmp_path / "b", "--html", tmp_path / "b"], "overwrite"),
    ]:
        assert sweep(*words) == 1
        assert message in capsys.readouterr().err
    with pytest.raises(lch.DataError, match="Pass Path"):
        lch.neuron_attribution(zoo.shared("lens"), str(file))
    assert file.read_text() == "text\na cat\n"


def test_toward_a_column_aims_at_its_values_and_the_controls_are_one_line(tmp_path, capsys):
    (tmp_path / "a.csv").write_text("text,cat\na cat, sat\nthe dog, ran\n")
    assert (
        sweep(
            "--data", tmp_path / "a.csv", "--toward", "cat", "--top", 2, "--ablation", "zero", "--save", tmp_path / "b"
        )
        == 0
    )
    assert lch.Attribution.load(tmp_path / "b").settings.toward == [" sat", " ran"]
    lines = capsys.readouterr().out.splitlines()
    assert lines[-1].startswith("Control: 20 random neurons")
    assert len(lines) < 12


def test_a_console_that_cannot_show_a_token(monkeypatch):
    monkeypatch.setattr(sys, "stdout", console := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    assert main(["circuit", zoo.checkpoint("gpt2"), "a 猫 cat", "a 猫 dog", "--toward", " sat", "--size", "1"]) == 0
    console.flush()
    assert rb"\u732b" in console.buffer.getvalue()
