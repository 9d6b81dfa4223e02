import pytest
import torch

import lch_lens as lch
from lch_lens import circuits
from lch_lens.cli import main
from tests import zoo
from tests.browser import opened
from tests.circuits.helpers import model_of, task_and_judge
from tests.judge.patching import BOTH


def test_figures_show_the_results():
    model, task = zoo.shared("lens", "gpt2", torch.float32), task_and_judge("gpt2", 8, ragged=False)[0]
    circuit, effects = circuits.find(model, task, 6), circuits.effects(model, task, BOTH, by_position=True)
    lines = {line.name: list(line.y) for line in lch.plots.circuit_curve(circuit).data}
    assert lines["unexplained, on held-out pairs"] == circuit.curve["error"].tolist()
    heads, _ = lch.plots.effect_map(effects).data
    assert heads.z[1, 4] == pytest.approx(
        effects.to_frame().query("kind == 'heads' and layer == 1 and position == 4")["effect"].sum()
    )
    with pytest.raises(lch.CentroidError, match="needs a path, a circuit"):
        lch.plots.write_circuit_page("a.html", effects, circuit)


def test_two_prompts_on_the_command_line_and_their_page_in_a_browser(tmp_path, capsys):
    zoo.require_lens(3, 4)
    playwright = pytest.importorskip("playwright.sync_api")
    words = ["the<b></script> cat", "a<b></script> dog", "--toward", " sat", "--versus", " ran", "--size", "12"]
    files = ["--html", str(tmp_path / "a.html"), "--save", str(tmp_path / "a")]
    assert main(["circuit", zoo.checkpoint("gpt2"), *words, *files]) == 0
    circuit = circuits.Circuit.load(tmp_path / "a")
    assert circuit.summary() in capsys.readouterr().out
    with opened(tmp_path / "a.html") as page:
        playwright.expect(page.locator(".figures")).to_contain_text(f"{circuit.report.error:.0%}")
        playwright.expect(page.locator("#curve title").first).to_contain_text("unexplained, on fitted pairs, at 1")
        playwright.expect(page.locator(".figures")).to_contain_text(f"Side effects{circuit.report.side_effects.kl:.2g}")
        playwright.expect(page.locator("#curve svg").last).to_contain_text("KL divergence of the knockout")
        playwright.expect(page.locator(".map th")).to_contain_text(["the", "<b>", "</script>", " cat"])
        assert page.locator("b").count() == 0
        unit = circuit.to_frame().query("kind == 'neurons'").index[0]
        page.locator(f'[data-node="{unit}"]').click()
        playwright.expect(page.locator("#panel")).to_contain_text("in a sample of the model's own text")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["a cat", "a dog"], "--toward"),
        (["missing.csv"], "no table"),
        (["a", "b", "c"], "quotes"),
        (["--toward", " a"], "need a prompt"),
    ],
)
def test_a_mistake_on_the_command_line_is_met_before_the_model_is_loaded(words, message, capsys):
    assert main(["circuit", "no model is loaded", *words]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["residual", "mlps"])
def test_activation_patching_is_drawn_as_layers_by_tokens(kind):
    task = circuits.Task("the cat sat", "the dog sat", " on", " ran")
    effects = circuits.effects(model_of(), task, kind, by_position=True, method="exact")
    figure = lch.plots.effect_map(effects)
    (heatmap,) = figure.data
    assert figure.layout.xaxis.ticktext[-3:] == ("the", " cat", " sat")
    assert heatmap.z.shape == (zoo.N_LAYERS, len(effects.tokens))
    for unit in effects.to_frame().itertuples():
        assert heatmap.z[unit.layer, unit.position] == pytest.approx(unit.effect)
    assert abs(heatmap.z[0, -2]) > 0


@pytest.mark.parametrize(
    ("prompts", "labels"),
    [([" cat sat cat"], (" cat (0)", " sat", " cat (2)")), ([" cat sat cat", " dog ran"], ("0", "1", "2"))],
)
def test_the_maps_axis_tells_repeats_apart_and_has_no_words_for_mixed_lengths(prompts, labels):
    task = circuits.Task(prompts, toward=" on")
    effects = circuits.effects(model_of(), task, "mlps", by_position=True, method="gradient", prepend_bos=False)
    assert lch.plots.effect_map(effects).layout.xaxis.ticktext == labels
