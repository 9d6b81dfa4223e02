"""Latents' neurons, steering and effects, judged by plain autograd and the SAE."""

import re
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest
import torch

import lch_lens as lch
from lch_lens import Span, circuits
from tests import oracle, zoo
from tests.browser import assert_fits_the_screen, opened
from tests.sae import corpus

TOKENS = zoo.tokens(4, 8)
SMALL = {"d_sae": 48, "k": 4, "training_tokens": 6000, "progress": False}
MODELS = [
    ("module", "gpt2"),
    ("bridge", "llama"),
    ("bridge", "opt"),
    ("processed bridge", "gpt2"),
    ("processed hooked", "llama"),
]


def model_of(host="lens", name="gpt2"):
    return zoo.shared(host, name, torch.float32)


@cache
def sae_of(name="gpt2"):
    return lch.train_sae(model_of("bridge", name), corpus.texts(), Span.mlp(1), **SMALL)


def judged(name, x):
    """Return the latents' inputs and values at some inputs of the plain model's MLP."""
    block, sae = oracle.model(name).get_submodule(f"{zoo.ARCHITECTURES[name].blocks}.1"), sae_of(name)
    x = x.detach().cpu().double().contiguous().requires_grad_()
    (centroid,) = torch.autograd.grad((block.fc2(block.fc1(x).relu()) if name == "opt" else block.mlp(x)).sum(), x)
    _, cached = sae.run_with_cache(centroid.to(sae.W_enc))
    return cached["hook_sae_acts_pre"].cpu(), cached["hook_sae_acts_post"].cpu()


def inputs_of(name, tokens=TOKENS):
    return oracle.trace(oracle.model(name), tokens, *oracle.paths(name, "mlp", 1))[0].detach().view(*tokens.shape, -1)


def seeing(model, name, seen):
    """Keep each input of the MLP's first linear map, after any steering."""
    block = getattr(model, "original_model", model).get_submodule(f"{zoo.ARCHITECTURES[name].blocks}.1")
    first = block.fc1 if name == "opt" else block.mlp.c_fc if name == "gpt2" else block.mlp.up_proj
    return getattr(first, "original_component", first).register_forward_pre_hook(
        lambda _, args: seen.append(args[0].detach())
    )


@pytest.mark.parametrize(("host", "name"), MODELS)
def test_contributions_add_up_to_the_latents_input(host, name):
    pre, values = judged(name, inputs_of(name)[:, 1:])
    latent = int((values != 0).sum(dim=(0, 1)).argmax())
    for pos, expected in ((None, pre[..., latent][values[..., latent] != 0]), (-1, pre[:, -1, latent])):
        table = lch.sae.latent_neurons(
            sae_of(name), model_of(host, name), zoo.placed(TOKENS), latent, pos=pos, batch_size=3
        )
        assert [table["contribution"].sum(), table["latent_input"][0]] == pytest.approx(
            [float(expected.mean())] * 2, abs=1e-4
        )
        assert (table["n_tokens"][0], table["neuron"].isna().sum(), len(table)) == (len(expected), 1, zoo.D_MLP + 1)


def test_a_contribution_is_what_that_neurons_mean_input_takes_away_and_the_table_can_be_passed_on():
    model, x, mlp, sae = model_of(), inputs_of("gpt2"), oracle.model("gpt2").transformer.h[1].mlp, sae_of()
    table = lch.sae.latent_neurons(sae, model, zoo.placed(TOKENS[:1]), 3, pos=-1, reference=zoo.placed(TOKENS))
    pre = mlp.c_fc(x).detach().requires_grad_()
    (gains,) = torch.autograd.grad(mlp.c_proj(mlp.act(pre)).sum(), pre)
    expected = (gains[0, -1] - gains[:, 1:].mean(dim=(0, 1))) * (sae.W_enc[:, 3].cpu().double() @ mlp.c_fc.weight)
    assert table["contribution"][:-1].tolist() == pytest.approx(
        expected.sort(descending=True).values.tolist(), abs=1e-4
    )

    ablated = lch.intervene(model, "a cat", None, table.head(1), toward=" an", versus=" a", n_controls=0)
    task = circuits.Task("a cat", toward=" an", versus=" a")
    report = circuits.Circuit(table.head(1), baseline="zero").evaluate(model, task)
    assert ablated["neuron"][0] == expected.argmax()
    assert ablated["change"][0] == pytest.approx(-report.knockout * report.gap, abs=1e-5)
    assert len(circuits.Circuit(table)) == zoo.D_MLP


@pytest.mark.filterwarnings("ignore:Latent")
@pytest.mark.parametrize(("host", "name"), MODELS[:3])
def test_steering_switches_latents_on_and_off_and_reports_what_it_did(host, name):
    model, sae, x = model_of(host, name), sae_of(name), inputs_of(name)
    before, reached = judged(name, x)[1], {"on": [], "off": []}
    for latent in (before != 0).sum(dim=(0, 1)).argsort(descending=True)[:6].tolist():
        for way, value in (("on", float(before[..., latent].max())), ("off", 0)):
            seen = []
            context = lch.sae.steer(sae, model, latent, value, pos=slice(2, None), best_effort=True)
            with context as steering, seeing(model, name, seen):
                model(zoo.placed(TOKENS))
            moved, table = seen[0].view(x.shape).cpu(), steering.to_frame()
            after = judged(name, moved)[1][:, 2:, latent].flatten()
            assert torch.allclose(moved[:, :2], x[:, :2].float(), atol=1e-4)
            assert table["after"].tolist() == pytest.approx(after.tolist(), abs=1e-3)
            assert table["before"].tolist() == pytest.approx(before[:, 2:, latent].flatten().tolist(), abs=1e-3)
            assert table["change"].tolist() == pytest.approx(
                ((moved - x).norm(dim=-1) / x.norm(dim=-1))[:, 2:].flatten().tolist(), abs=1e-3
            )
            assert table["reached"].tolist() == ((after - value).abs() <= 0.02 * value).tolist()
            # With 64 ReLUs, a latent's input moves in coarse steps, so it is asked only to fire.
            is_right = after > 0 if (name, way) == ("opt", "on") else torch.tensor(table["reached"].to_numpy())
            reached[way] += is_right[(before[:, 2:, latent].flatten() != 0) == (way == "off")].tolist()
    assert min(sum(each) / len(each) for each in reached.values()) > 0.8


@pytest.mark.parametrize("host", ["module", "bridge", "processed hooked"])
def test_steering_around_generate_is_steering_one_pass_over_the_text(host):
    model, sae, prompt = model_of(host), sae_of(), zoo.placed(TOKENS[:1, :3])
    values = judged("gpt2", inputs_of("gpt2"))[1].flatten(end_dim=1)
    latent = int((values != 0).sum(dim=0).argmax())
    options = {"min_new_tokens": 4} if host == "module" else {"stop_at_eos": False, "verbose": False}
    with lch.sae.steer(sae, model, latent, float(values[:, latent].max()), pos=[1, 4, 5]) as stepwise:
        tokens = model.generate(prompt, max_new_tokens=4, do_sample=False, **options)
    with lch.sae.steer(sae, model, latent, float(values[:, latent].max()), pos=[1, 4, 5]) as at_once:
        model(tokens[:, :-1].clone(), attention_mask=torch.ones_like(tokens[:, :-1]))
    assert stepwise.to_frame()[["pass", "position"]].to_numpy().tolist() == [[0, 1], [2, 4], [3, 5]]
    assert stepwise.to_frame()["change"].tolist() == pytest.approx(at_once.to_frame()["change"].tolist(), abs=0.01)


@pytest.mark.filterwarnings("ignore:Latent")
def test_steering_reaches_another_thread_and_a_cache_and_outlasts_a_hook():
    model, sae, tokens, name = model_of("bridge"), sae_of(), zoo.placed(TOKENS[:1]), "blocks.1.mlp.hook_in"
    values = judged("gpt2", inputs_of("gpt2"))[1].flatten(end_dim=1)
    latent = int((values != 0).sum(dim=0).argmax())
    with ThreadPoolExecutor(1) as other, lch.sae.steer(sae, model, latent, 0) as steering:
        there, (here, cache) = other.submit(model, tokens).result(), model.run_with_cache(tokens)
        model.run_with_hooks(tokens, fwd_hooks=[(name, lambda x, hook: inputs_of("gpt2", TOKENS[:1]).to(x))])
    assert torch.allclose(there, here, atol=1e-5)
    assert not torch.allclose(here, model(tokens), atol=1e-3)
    table = steering.to_frame()
    assert table.groupby("pass")["reached"].sum().tolist() == [table["reached"][:7].sum()] * 3
    assert judged("gpt2", cache[name])[1][0, 1:, latent].tolist() == pytest.approx(
        table["after"][:7].tolist(), abs=1e-3
    )


@pytest.mark.parametrize(
    ("value", "pos", "message"), [(1e4, None, "can't be brought to 1e.04 at position 1"), (0, 9, "No token lay")]
)
def test_steering_that_does_not_do_what_was_asked_is_refused(value, pos, message):
    with pytest.raises(lch.CentroidError, match=message), lch.sae.steer(sae_of(), model_of(), 0, value, pos=pos):
        model_of()("a cat")


def test_at_best_effort_a_failure_is_listed_and_bos_is_left_alone():
    with lch.sae.steer(sae_of(), model_of(), 0, 1e4, max_change=0.1, best_effort=True) as steering:
        model_of()("a cat")
    assert steering.failures["position"].tolist() == [1, 2]
    assert steering.failures["change"].tolist() == pytest.approx([0.1, 0.1], rel=0.01)


@pytest.mark.filterwarnings("ignore:The model doesn't do")
def test_effects_are_those_of_steering_beside_random_changes_of_the_same_size():
    model, sae = model_of(), sae_of()
    table = lch.sae.latent_effects(sae, model, circuits.Task(zoo.PROMPTS, toward=" an", versus=" a"), 4, batch_size=2)
    an, a = map(model.to_single_token, (" an", " a"))

    def metric():
        return torch.stack([model(prompt)[0, -1, an] - model(prompt)[0, -1, a] for prompt in zoo.PROMPTS]).detach()

    assert table["effect"].abs().is_monotonic_decreasing
    for row in table.itertuples():
        with lch.sae.steer(sae, model, row.latent, 0) as steering:
            off = metric()
        fired = steering.to_frame().query("before != 0")
        assert [row.effect, row.tokens, row.change] == pytest.approx(
            [float((metric() - off).mean()), len(fired) / 2, fired["change"].mean()], abs=1e-3
        )
        assert 0 < row.control < 1


def test_what_has_no_closed_form_is_refused():
    blocks = lch.train_sae(
        model_of(), corpus.texts(), Span.blocks(1), end_pos="own", **SMALL | {"training_tokens": 100}
    )
    for arguments, message in [
        ((blocks, model_of(), 0, 1), "Span.mlp"),
        ((sae_of(), model_of("bridge", "llama"), 0, 1), "trained on"),
        ((model_of(), sae_of(), 0, 1), "first argument"),
        ((sae_of(), model_of(), 48, 1), "0 to 47"),
        ((sae_of(), model_of(), 0, -1), "at least 0"),
    ]:
        with pytest.raises(lch.CentroidError, match=message), lch.sae.steer(*arguments):
            pass


MISSED_BY_THE_SEARCH = """() => {
  const missed = [];
  for (const link of document.querySelectorAll("#rows a")) {
    link.click();
    const texts = selector => [...document.querySelectorAll(selector)].map(element => element.textContent);
    const quoted = [
      ...texts(`tr:has([href="${link.hash}"]) code`),
      ...texts("#panel code").map(chip => chip.replace(/ \\S+$/, "")),
    ];
    const shaded = texts('#panel span[title]:not([title="about 0"], [title="not measured"])');
    for (const query of new Set([...quoted, ...quoted.map(token => token.slice(1, -1)), ...shaded])) {
      document.querySelector("#search").value = query;
      document.querySelector("#search").dispatchEvent(new Event("input"));
      if (link.closest("tr").hidden) missed.push(query);
    }
  }
  return missed;
}"""


def test_the_page_is_searched_and_has_an_address_for_each_latent(tmp_path):
    expect = pytest.importorskip("playwright.sync_api").expect
    texts = [f"{text}{zoo.MARKUP[i % 3]} a" for i, text in enumerate(corpus.texts())]
    codes = lch.sae.encode(sae_of(), model_of(), texts)
    latents = codes.frequencies.argsort(descending=True)[:8].tolist()
    # With one top example, the list has tokens that no example shows.
    lch.plots.write_sae_page(tmp_path / "a.html", codes, latents, n=1, sae=sae_of(), model=model_of())
    top = codes.top(latents[-1])
    assert f"«{top['token'][0]}»" in top["text"][0]
    assert top["text"][0].replace("«", "").replace("»", "") == texts[top["example"][0]]
    with opened(tmp_path / "a.html", 1280) as page:
        links, heading, search = page.locator("#rows a:visible"), page.locator("#panel h3"), page.locator("#search")
        expect(page.locator("h1")).to_contain_text("tiny: centroids of Span.mlp(1)")
        for width, latent in ((1280, latents[2]), (390, latents[-1])):
            page.set_viewport_size({"width": width, "height": 450})  # So low that a click scrolls the page.
            links.nth(latents.index(latent)).dblclick()
            expect(heading).to_have_text(f"latent {latent}")
            expect(heading).to_be_in_viewport()
            assert_fits_the_screen(page)
        page.reload()
        expect(heading).to_have_text(f"latent {latents[-1]}")
        rows = dict(row.split("\t") for row in page.locator("#panel tr:has(td)").all_inner_texts())
        total = float(rows.pop("the sum"))
        assert total == pytest.approx(top["value"][:4].mean(), rel=0.01)
        assert sum(map(float, rows.values())) == pytest.approx(total, rel=0.02)
        assert 8 + sum(int(name.split()[0]) for name in rows if "more" in name) == zoo.D_MLP

        page.go_back()
        expect(heading).to_have_text(f"latent {latents[2]}")
        for key in ("Escape", "ArrowUp", "Space"):
            page.keyboard.press(key)
        assert page.url.endswith(f"#latent={latents[1]}")
        search.fill(str(latents[3]))
        search.press("Enter")
        expect(heading).to_have_text(f"latent {latents[3]}")
        search.fill("a")  # It is in "cat" and "sat" too.
        expect(page.locator(".match").first).to_have_text(re.compile(r"'\s?a'$"))
        search.fill("zebra")
        expect(page.locator("#count")).to_contain_text("0 of the 8")
        assert page.evaluate(MISSED_BY_THE_SEARCH) == []
        chips = page.evaluate("data.entries.flatMap(entry => entry.sections.flatMap(section => section.chips ?? []))")
        assert min(abs(float(chip.split()[-1])) for chip in chips) >= 0.1
        assert page.locator("b").count() == 0
