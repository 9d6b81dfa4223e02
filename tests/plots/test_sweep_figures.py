import pytest

import lch_lens as lch
from lch_lens.cli import main
from tests import zoo
from tests.browser import opened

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


@pytest.mark.parametrize("width", [1280, 390])
def test_the_page_in_a_browser(width, tmp_path):
    zoo.require_lens(3, 4)
    playwright = pytest.importorskip("playwright.sync_api")
    file = tmp_path / "sweep.html"
    options = ["--pos", "all", "--ablation", "zero", "--html", str(file)]
    assert main(["sweep", zoo.checkpoint("gpt2"), PROMPT, *options]) == 0
    with opened(file, width) as page:
        ticks = page.locator(".js-plotly-plot").nth(1).locator(".xtick text")
        playwright.expect(ticks).to_have_text(["<|endoftext|>", "the", "<b>", "=1+1", "</script>", " cat"])
        assert f"<|endoftext|>{PROMPT}" in page.inner_text("body")
        assert page.locator("b").count() == page.evaluate("document.documentElement.scrollWidth") - width == 0
        layer, neuron = page.locator("tbody tr").first.locator("td").all_inner_texts()[:2]
        playwright.expect(lead := page.locator("p").first).to_contain_text(f"layer {layer}, neuron {neuron} moves")
        playwright.expect(lead).to_contain_text("set to zero")
        playwright.expect(page.locator("h2").first).to_have_text("The top neurons")
        playwright.expect(page.locator(".legendtext").last).to_contain_text("control")

        scatter = page.locator(".js-plotly-plot").nth(2)
        scatter.scroll_into_view_if_needed()
        scatter.locator(".trace").last.locator(".point").first.hover(force=True)
        playwright.expect(scatter.locator(".hovertext")).to_contain_text("highest at")
