"""The page of circuits and graphs, in a browser."""

import xml.etree.ElementTree as ET

import pytest
from PIL import Image

import lch_lens as lch
from lch_lens import circuits
from lch_lens.cli import main
from tests import zoo
from tests.browser import opened
from tests.circuits.helpers import QUIET, model_of
from tests.judge.patching import BOTH

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = [QUIET, pytest.mark.usefixtures("few_steps")]
WIDTHS = (1280, 390)
PROMPTS = ["the<b></script> cat sat on", "a dog ran", "the dog sat on"]
TASK = circuits.Task(PROMPTS, ["a<b></script> dog sat on", "a cat ran", "a cat sat on"], " a", " mat")


def assert_fits(page):
    """Nothing scrolls sideways, and every node lies within the drawing with a label that can be read."""
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert page.evaluate(
        "(box => box.scrollWidth <= box.clientWidth && box.scrollHeight <= box.clientHeight + 1)(drawing)"
    )
    assert page.evaluate("11 * drawing.firstChild.getScreenCTM().a") >= 9


def assert_panel_is_in_view(page):
    top = page.locator("#panel h3").bounding_box()["y"]
    assert 0 <= top <= page.viewport_size["height"] / 2 + 1


def test_a_circuit_of_200_units_on_prompts_of_several_lengths(tmp_path):
    circuit = circuits.Circuit(circuits.effects(model_of(), TASK, BOTH, method="gradient").top(198))
    explanation, reference = circuit.explain(model_of(), TASK, n_exact=0), circuits.Reference.of(model_of(), PROMPTS)
    lch.plots.write_circuit_page(tmp_path / "a.html", circuit, explanation, reference=reference)
    assert (tmp_path / "a.html").stat().st_size < 1e6
    table = circuit.to_frame()
    head, unsure = table.query("kind == 'heads'").index[0], table.query("abs(effect) < 2 * stderr").index[0]
    by_token = circuits.effects(model_of(), TASK[0], BOTH, by_position=True, n_steps=5).to_frame()
    acts_on = (
        by_token.merge(table.loc[[head], ["kind", "layer", "index"]]).set_index("position")["effect"].abs().idxmax()
    )
    for width in WIDTHS:
        with opened(tmp_path / "a.html", width) as page:
            expect(page.locator("h1")).to_contain_text("chooses ' a' over ' mat'")
            expect(page.locator(".behaviour")).to_contain_text(PROMPTS[0])
            assert (page.locator("b").count(), page.locator(".unit").count()) == (0, 199)
            assert_fits(page)
            assert page.evaluate(f"data.nodes[{head}].column") == acts_on
            tops = page.locator(".unit > rect:first-of-type").evaluate_all(
                "all => all.map(each => +each.getAttribute('y'))"
            )
            assert tops == sorted(tops)

            page.locator(f'[data-node="{head}"]').press("Space")
            expect(heading := page.locator("#panel h3")).to_have_text(
                name := f"head {table['layer'][head]}.{table['index'][head]}"
            )
            assert_panel_is_in_view(page)
            assert page.locator("#panel .attends").count() == 3
            assert page.locator(".edge.chosen").count() == page.locator("#panel li").count() > 0
            other = (link := page.locator("#panel li button").last).inner_text()
            link.press("Enter")
            expect(heading).to_have_text(other)
            expect(heading).to_be_focused()
            page.reload()
            expect(heading).to_have_text(other)
            page.go_back()
            expect(heading).to_have_text(name)
            page.locator(f'[data-node="{unsure}"]').click()
            expect(page.locator("#panel")).to_contain_text("within its error")
            expect(page.locator("#panel")).not_to_contain_text("the behaviour")

            page.locator("#threshold").fill("50")
            kept = {*table.index[table["effect"].abs() >= table["effect"].abs().max() / 2], unsure}
            expect(page.locator("#count")).to_have_text(f"{len(kept)} of 198 nodes")


def test_a_prompts_graph_from_the_command_with_notes_and_an_svg(tmp_path, capsys):
    files = [word for flag in ("html", "save", "neuronpedia") for word in (f"--{flag}", str(tmp_path / f"a.{flag}"))]
    kept = str(tmp_path / "reference.safetensors")
    assert main(["trace", zoo.checkpoint("gpt2"), PROMPTS[0], "--size", "12", "--save-reference", kept]) == 0
    first = capsys.readouterr().out
    assert main(["trace", zoo.checkpoint("gpt2"), PROMPTS[0], "--size", "12", "--reference", kept, *files]) == 0
    graph = circuits.Graph.load(tmp_path / "a.save")
    assert graph.summary() in first
    neuron = graph.nodes.query("kind == 'neurons'").index[0]
    for width in WIDTHS:
        with opened(tmp_path / "a.html", width) as page:
            assert_fits(page)
            assert page.locator('.unit text:text-is("!")').count() == graph.nodes["disagrees"].sum()
            page.locator(f'[data-node="{neuron}"]').click()
            expect(page.locator("#panel")).to_contain_text("Where it is")
            page.get_by_label("Label", exact=True).fill("</script><b>")
            page.get_by_label("Group", exact=True).fill("pets")
            expect(page.locator("#groups")).to_contain_text("pets")
            before = page.locator("#drawing svg").bounding_box()["width"]
            page.get_by_text("Zoom in").click()
            assert page.locator("#drawing svg").bounding_box()["width"] == pytest.approx(1.5 * before, abs=2)
            for button, name in (("Save as SVG", "a.svg"), ("Save with notes", "notes.html")):
                with page.expect_download() as download:
                    page.get_by_text(button).click()
                download.value.save_as(tmp_path / name)
    assert "pets" in ET.parse(tmp_path / "a.svg").getroot().itertext()
    with opened(tmp_path / "notes.html") as page:
        expect(page.locator("#groups")).to_contain_text("</script><b>")
        assert (page.locator("b").count(), page.locator(".unit").count()) == (0, len(graph.nodes) + 1)


def test_an_images_effects_and_attention_lie_over_its_picture(tmp_path):
    model, images = model_of("lens", "vit"), [Image.effect_mandelbrot((8, 8), (-2, -1, n, 1), 20) for n in (0, 1)]
    task = circuits.Task(images[:1], images[1:], 0)
    circuit = circuits.Circuit([("input", "m0"), ("m0", "a1.h0<k>"), ("input", "a1.h0<v>"), ("a1.h0", "logits")])
    lch.plots.write_circuit_page(tmp_path / "a.html", circuit, explanation := circuit.explain(model, task))
    lch.plots.write_graph_page(tmp_path / "b.html", graph := circuits.trace(model, images[0], size=20, units="heads"))
    assert graph.tokens == ["class", "patch 0,0", "patch 0,1", "patch 1,0", "patch 1,1"]
    for name, width, nodes in (("a.html", 390, explanation.nodes), ("b.html", 1280, graph.nodes)):
        with opened(tmp_path / name, width) as page:
            assert_fits(page)
            head = nodes.query("kind == 'heads'").index[0]
            page.locator(f'[data-node="{head}"]').click()
            picture = page.locator("#panel .picture").first
            assert (picture.locator("image").count(), picture.locator("rect").count()) == (1, 4)
            assert page.locator(".behaviour img").count() == 1


def test_a_page_says_when_its_graph_has_another_baseline(tmp_path):
    model, task = model_of(), circuits.Task(zoo.tokens(2), zoo.tokens(2, seed=1), 3, 5)
    circuit = circuits.Circuit([("heads", 1, 0)], baseline="counterfactual")
    for options, is_other in (({}, False), ({"reference": task}, True)):
        lch.plots.write_circuit_page(tmp_path / "page.html", circuit, circuit.explain(model, task, **options))
        assert ("its mean value instead" in (tmp_path / "page.html").read_text()) == is_other
