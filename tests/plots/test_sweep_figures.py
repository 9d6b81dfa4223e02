import html
import re

import pytest

import lch_lens as lch
from lch_lens.cli import main
from tests import zoo
from tests.browser import assert_fits_the_screen, opened
from tests.settings import FIXTURES

PROMPT = "the<b>=1+1</script> cat"


def test_figures_show_the_scores():
    result = lch.neuron_attribution(zoo.shared("lens"), "a cat", pos=None, keep="position")
    drawn = {x: y for trace in lch.plots.layer_scatter(result, 1).data for x, y in zip(trace.x, trace.y, strict=True)}
    assert [drawn[neuron] for neuron in range(zoo.D_MLP)] == result[1].tolist()
    (heatmap,) = lch.plots.position_map(result).data
    at_the_end = lch.neuron_attribution(zoo.shared("lens"), "a cat")
    assert heatmap.z[:, -1] == pytest.approx([float(scores.max()) for scores in at_the_end.values()], rel=0.02)
    with pytest.raises(lch.CentroidError, match="keep="):
        lch.plots.position_map(at_the_end)


@pytest.mark.parametrize(
    ("aim", "words"),
    [
        ({"toward": " an"}, "' an' against the mean logit"),
        ({"toward": 3, "versus": [" a", " a"]}, "logit 3 against ' a'"),
        ({"toward": [" an", " a"]}, "each example's own answer (the first is ' an') against the mean logit"),
        ({"readout": lambda end: end[..., 0].sum(-1)}, "the readout= that you gave"),
        ({}, "nothing: the readout is all ones"),
    ],
)
def test_a_saved_sweeps_page_says_what_it_was_aimed_at(aim, words, tmp_path):
    lch.neuron_attribution(zoo.shared("lens"), ["a cat", "a dog"], [1], radius=0, **aim).save(tmp_path / "sweep")
    lch.plots.write_sweep_page(tmp_path / "a.html", lch.Attribution.load(tmp_path / "sweep"))
    assert f"<dt>Aimed at</dt><dd>{words}</dd>" in html.unescape((tmp_path / "a.html").read_text("utf-8"))


def test_the_earliest_files_know_their_aim_too():
    figure = lch.plots.position_map(lch.Attribution.load(FIXTURES / "attribution-1.safetensors"))
    assert figure.layout.title.text.endswith("aimed at ' an' against the mean logit")


def test_ablated_neurons_are_listed_even_if_they_are_not_in_the_top(tmp_path):
    result = lch.neuron_attribution(zoo.shared("lens"), "a cat", [1], pos=slice(1, None), radius=0)
    first, last = int(result[1].argmax()), int(result[1].argmin())
    table = lch.intervene(zoo.shared("lens"), "a cat", result, [(1, last)], n_controls=0)
    lch.plots.write_sweep_page(tmp_path / "a.html", result, n=1, interventions=table)
    page = (tmp_path / "a.html").read_text("utf-8")
    assert re.findall('href="#neuron=(.*?)"', page) == [f"1.{first}", f"1.{last}"]
    assert "over positions [1:]" in page
    with pytest.raises(lch.CentroidError, match="interventions="):
        lch.plots.write_sweep_page(tmp_path / "a.html", result, interventions=table.assign(layer=0))


@pytest.mark.filterwarnings("ignore:An aimed score")
def test_the_page_in_a_browser(tmp_path):
    zoo.require_lens(3, 4)
    expect = pytest.importorskip("playwright.sync_api").expect
    file = tmp_path / "sweep.html"
    options = ["--pos", "all", "--toward", " an", "--versus", "<b>", "--ablation", "zero"]
    files = ["--html", str(file), "--save", str(tmp_path / "sweep")]
    assert main(["sweep", zoo.checkpoint("gpt2"), PROMPT, *options, *files]) == 0
    result = lch.Attribution.load(tmp_path / "sweep")
    top = result.top(10)
    keys = [f"{row.layer}.{row.neuron}" for row in top.itertuples()]
    with opened(file, 390) as page:
        heading, links = page.locator("#panel h3"), page.locator("#rows a:visible")
        expect(page.locator("h1, h2")).to_contain_text(["aimed at ' an' against '<b>'"] * 2)
        expect(page.locator(".behaviour").first).to_contain_text(f"<|endoftext|>{PROMPT}")
        expect(page.locator(".finding")).to_contain_text("set to zero")
        expect(page.locator("#rows th")).to_have_text(["neuron", "score", "rank", "highest at", "change"])
        expect(page.locator(".columns dt")).to_have_text(page.locator("#rows th").all_inner_texts())
        expect(links).to_have_text(keys)
        expect(page.locator("#rows td:nth-child(2)")).to_have_text([f"{score:.3g}" for score in top["score"]])
        expect(page.locator(".map tr").last).to_have_text(f"<|endoftext|>{PROMPT}")
        assert_fits_the_screen(page)

        for key in ("Tab", "Tab", "ArrowDown", "Enter"):
            page.keyboard.press(key)
        expect(heading).to_have_text(f"neuron {keys[1]}")
        expect(heading).to_be_in_viewport()
        assert page.url.endswith(f"#neuron={keys[1]}")
        shades = page.locator("#panel span[title]").evaluate_all("all => all.map(span => Number(span.title))")
        assert shades == pytest.approx(result.kept(top["layer"][1])[top["neuron"][1]].tolist(), rel=0.01)
        page.go_back()
        expect(links.nth(1)).to_be_focused()

        for key in ("Tab", "ArrowDown", "ArrowLeft"):
            page.keyboard.press(key)
        scores = result.kept(-2).iloc[-2]
        expect(page.locator("#cell")).to_contain_text("'</script>'")
        expect(page.locator("#cell")).to_contain_text(f".{scores.idxmax()}, with a score of {scores.max():.3g}")
        page.locator("#search").fill("<b>")
        at_token = [result.kept(row.layer)[row.neuron][2] for row in top.itertuples()]
        expect(links.first).to_have_text(keys[at_token.index(max(at_token))])
        assert page.locator("b").count() == 0
