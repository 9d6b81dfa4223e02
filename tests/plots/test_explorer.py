"""The page of circuits and graphs, in a browser."""

import json
import re
import xml.etree.ElementTree as ET
from dataclasses import replace
from pathlib import Path

import pytest
from PIL import Image

import lch_lens as lch
from lch_lens import circuits
from lch_lens.circuits.tracing.grouping.graph_route import main_routes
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


FAULTS_OF_DRAWING = """() => {
  const boxes = [...document.querySelectorAll("#drawing .shape")].map(shape => shape.getBBox());
  const holds = (box, {x, y}) => x > box.x && x < box.x + box.width && y > box.y + 1 && y < box.y + box.height - 1;
  const points = line => Array.from({length: 60}, (_, n) => line.getPointAtLength(line.getTotalLength() * n / 59));
  const spills = text => text.getBBox().width > text.parentNode.querySelector(".shape").getBBox().width;
  return {
    edgesThroughBoxes: [...document.querySelectorAll("#drawing .line")]
      .filter(line => points(line).some(point => boxes.some(box => holds(box, point)))).length,
    spiltLabels: [...document.querySelectorAll("[data-node] text")].filter(spills).length,
  };
}"""


def page_data(path):
    """The JSON that a page is drawn from, which holds all its sentences."""
    return json.loads(re.search(r'id="data"[^>]*>(.*?)</script>', path.read_text("utf-8"))[1])


def assert_fits(page):
    """The page doesn't scroll sideways, labels can be read and lie in their boxes, and no edge runs through a box."""
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert page.evaluate("drawing.scrollHeight <= drawing.clientHeight + 1")
    assert page.evaluate("11 * drawing.firstChild.getScreenCTM().a") >= 9
    assert page.evaluate(FAULTS_OF_DRAWING) == {"edgesThroughBoxes": 0, "spiltLabels": 0}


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
    # The prompts' lengths differ, so the map is of the one whose words are under it.
    data = page_data(tmp_path / "a.html")
    (last_heads,) = [row["values"] for row in data["map"]["rows"] if row["name"] == "attn 1"]
    in_prompt = by_token.query("kind == 'heads' and layer == 1").groupby("position")["effect"].sum()
    assert last_heads == pytest.approx(in_prompt.tolist(), rel=0.02, abs=0.005)
    assert set(explanation.effect_map["token"]) == {""}
    assert "".join(column["text"] for column in data["map"]["columns"]).endswith(PROMPTS[0])
    for neuron in table.query("kind == 'neurons'").index:
        assert any("promotes" in section["title"] for section in data["nodes"][neuron]["sections"])

    for width in WIDTHS:
        with opened(tmp_path / "a.html", width) as page:
            expect(page.locator("h1")).to_contain_text("chooses ' a' over ' mat'")
            expect(page.locator(".behaviour")).to_contain_text(PROMPTS[0])
            assert (page.locator("b").count(), page.locator(".unit").count()) == (0, 199)
            assert_fits(page)
            assert page.evaluate(f"data.nodes[{head}].column") == acts_on
            expect(page.locator(".map th small")).to_have_text([str(place) for place in range(len(in_prompt))])

            page.locator(f'[data-node="{head}"]').press("Space")
            expect(heading := page.locator("#panel h3")).to_have_text(
                name := f"head {table['layer'][head]}.{table['index'][head]}"
            )
            assert_panel_is_in_view(page)
            assert page.locator("#panel .attends").count() == 3
            assert page.locator(".edge.chosen").count() == page.locator("#panel li").count() > 0
            other = (link := page.locator("#panel li a").last).inner_text()
            link.press("Enter")
            expect(heading).to_have_text(other)
            expect(heading).to_be_focused()
            page.reload()
            expect(heading).to_have_text(other)
            page.go_back()
            expect(heading).to_have_text(name)
            page.keyboard.press("Escape")
            expect(page.locator(f'[data-node="{head}"]')).to_be_focused()
            page.locator(f'[data-node="{unsure}"]').click()
            expect(page.locator("#panel p").first).to_contain_text("within its error")
            expect(page.locator(".unit.chosen .shape")).to_have_attribute("fill", "white")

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
    group, label = graph.nodes["group"][neuron], "</script><b> and a label of many more words"
    with opened(tmp_path / "a.html", 1280) as page:
        assert_fits(page)
        expect(page.locator(".finding")).to_have_text(graph.finding)
        assert page.locator(".group").count() == len(graph.groups)
        assert page.locator(".edge.chosen").count() == len({row for route in main_routes(graph) for row in route.index})
        assert page.locator("#drawing .edge").count() <= 2 * len(graph.groups) + 5
        page.locator('#drawing [tabindex="0"]').press("ArrowDown")
        expect(page.locator(".group:focus")).to_have_count(1)

        page.set_viewport_size({"width": 390, "height": 800})
        page.locator("#drawing").get_by_label(group, exact=True).press("Enter")
        page.reload()
        expect(page.locator("#panel h3")).to_have_text(group)
        assert_fits(page)
        assert_panel_is_in_view(page)
        assert page.locator("#panel .members li").count() == graph.groups["size"][group]
        page.locator(f'[data-node="{neuron}"]').click()
        expect(page.locator("#panel")).to_contain_text("Where it is")
        page.get_by_label("Label", exact=True).fill(label)
        page.get_by_label("Group", exact=True).fill("pets")
        page.get_by_role("button", name="All nodes").click()
        page.reload()
        assert_fits(page)
        lines = page.locator(f'[data-node="{neuron}"] text').all_text_contents()
        assert " ".join(lines[1:]) == f"{label} pets"
        expect(page.locator("#groups code")).to_have_text(f'graph.regroup(model, {{"pets": [{neuron}]}}).groups')

        before = page.locator("#drawing svg").bounding_box()["width"]
        for _ in range(3):
            page.get_by_text("Zoom in").click()
        assert page.locator("#drawing svg").bounding_box()["width"] == pytest.approx(1.5**3 * before, rel=0.01)
        expect(page.locator(f'[data-node="{neuron}"]')).to_be_in_viewport(ratio=0.5)
        for button, name in (("Save as SVG", "a.svg"), ("Save with notes", "notes.html")):
            with page.expect_download() as download:
                page.get_by_text(button).click()
            download.value.save_as(tmp_path / name)
    assert "pets" in ET.parse(tmp_path / "a.svg").getroot().itertext()
    with opened(tmp_path / "notes.html") as page:
        page.get_by_role("button", name="All nodes").click()
        expect(page.locator("#groups")).to_contain_text("</script><b>")
        assert (page.locator("b").count(), page.locator(".unit").count()) == (0, len(graph.nodes) + 1)


def test_only_measurements_beyond_their_error_shade_a_graph_and_sentences_say_which_way(tmp_path):
    graph = circuits.trace(model_of(), PROMPTS[0], " mat", size=6, reference=PROMPTS)
    assert graph.predictions["token"][0] != " mat"
    rows = [*graph.nodes.query("kind == 'tokens'").index[:2], *graph.nodes.query("kind != 'tokens'").index[:3]]
    nodes = graph.nodes.copy()
    nodes.loc[rows, ["effect", "measured", "stderr"]] = [
        (-9, 4.4, 0.2),
        (9, 0.3, 0.2),
        (-8, 2.5, float("nan")),
        (8, -1.5, float("nan")),
        (8, 3e-7, float("nan")),
    ]
    provenance = replace(graph._provenance, template_options={"enable_thinking": False})
    groups = graph.groups.assign(effect=9.0, measured=-7.0, stderr=float("nan"))
    lch.plots.write_graph_page(tmp_path / "a.html", replace(graph, nodes=nodes, groups=groups, _provenance=provenance))
    data = page_data(tmp_path / "a.html")
    shown = [data["nodes"][row] for row in rows]
    assert [node["tone"] for node in shown] == ["helps", "unknown", "helps", "hinders", "unknown"]
    assert "lowers the answer's logit by 4.4 ± 0.2" in shown[0]["facts"][0]
    assert "within its error" in shown[1]["facts"][0]
    assert shown[2]["facts"][0] == "Removing it lowers the answer's logit by 2.5."
    assert shown[3]["facts"][0] == "Removing it raises the answer's logit by 1.5."
    assert shown[4]["facts"][0].startswith("Removing it moves the answer's logit by less than 0.00")
    assert {(group["tone"], group["figure"]) for group in data["groups"]} == {("hinders", "removed: logit ↑7")}
    assert {edge["tone"] for edge in data["edges"] if "guess" in edge["text"]} == {"unknown"}
    drawn_from = {edge["source"] for edge in data["groupEdges"] if not edge.get("onlyIfChosen")}
    assert (rows[0] in drawn_from) == (rows[0] in set(graph.group_edges["token"].dropna()))
    assert "enable_thinking=False" in data["nodes"][-1]["facts"][-1]
    assert "says" not in re.search("<h1>(.*)</h1>", (tmp_path / "a.html").read_text("utf-8"))[1]


@pytest.mark.parametrize("source", ["graph-1", "graph-2", "unchecked"])
def test_tokens_that_were_not_swapped_and_groups_that_were_not_removed_have_no_measured_figure(source, tmp_path):
    if source == "unchecked":
        graph = circuits.trace(model_of(), PROMPTS[2], size=6, reference=PROMPTS, check=False)
    else:
        graph = circuits.Graph.load(Path(__file__).parents[1] / "fixtures" / f"{source}.safetensors")
    lch.plots.write_graph_page(tmp_path / "a.html", graph)
    data = page_data(tmp_path / "a.html")
    assert {data["nodes"][row]["tone"] for row in graph.nodes.query("kind == 'tokens'").index} == {"unknown"}
    assert {group.get("figure", "guess").partition(":")[0] for group in data["groups"]} == {"guess"}
    assert all("guess" in edge["text"] for edge in data["edges"] + data["groupEdges"])


def test_a_targets_page_names_it_and_says_why_no_neuron_has_promoted_tokens(tmp_path):
    graph = circuits.trace(model_of(), PROMPTS[2], target=("neurons", 1, 3), size=4, units="neurons", reference=PROMPTS)
    lch.plots.write_graph_page(tmp_path / "a.html", graph)
    data = page_data(tmp_path / "a.html")
    assert "What drives neuron 1.3" in (tmp_path / "a.html").read_text("utf-8")
    assert not any("probability" in fact or "logit" in fact for node in data["nodes"] for fact in node["facts"])
    neuron = data["nodes"][graph.nodes.query("kind == 'neurons'").index[0]]
    assert "the pass stops at the target" in neuron["sections"][-1]["text"]


def test_an_edge_circuits_page_says_what_each_of_an_edges_two_figures_is_and_how_to_measure_a_node(tmp_path):
    circuit = circuits.Circuit([("m0", "logits"), ("input", "m0"), ("m0", "a1.h0<k>"), ("a1.h0", "logits")])
    lch.plots.write_circuit_page(tmp_path / "a.html", circuit, circuit.explain(model_of(), TASK[1:]))
    data = page_data(tmp_path / "a.html")
    (mlp,) = [node for node in data["nodes"] if node["name"] == "MLP 0"]
    assert "cut together" in mlp["facts"][0]
    assert all(edge["text"].startswith("Cutting this edge alone") for edge in data["edges"])
    line = data["measuringLine"].replace("ROWS", str(mlp["tableRows"]))
    by_hand = circuits.Circuit([("m0", "logits"), ("m0", "a1.h0<k>")]).evaluate(model_of(), TASK[1:])
    assert (
        eval(line, {"circuits": circuits, "circuit": circuit, "model": model_of(), "task": TASK[1:]})
        == by_hand.knockout
    )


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
            page.evaluate(f"location.hash = 'node={head}'")
            picture = page.locator("#panel .picture").first
            expect(picture.locator("rect")).to_have_count(4)
            assert picture.locator("image").count() == 1
            # The deepest patch is nearly opaque, over a grey photo, so that it can be seen.
            fills = page.locator("#panel .picture rect").evaluate_all("all => all.map(p => p.getAttribute('fill'))")
            assert max(int(fill[-2:], 16) for fill in fills) > 200
            expect(picture.locator("image")).to_have_css("filter", re.compile("grayscale"))
            assert page.locator(".behaviour img, #prompt img, #prompt image").count() > 0


def test_a_page_says_when_its_graph_has_another_baseline(tmp_path):
    model, task = model_of(), circuits.Task(zoo.tokens(2), zoo.tokens(2, seed=1), 3, 5)
    circuit = circuits.Circuit([("heads", 1, 0)], baseline="counterfactual")
    for options, is_other in (({}, False), ({"reference": task}, True)):
        lch.plots.write_circuit_page(tmp_path / "page.html", circuit, circuit.explain(model, task, **options))
        assert ("its mean value instead" in (tmp_path / "page.html").read_text()) == is_other
