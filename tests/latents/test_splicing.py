"""Latents as the units of circuits, against splicing by hand."""

import shutil
from functools import cache

import pytest
import torch
from sae_lens import SAE

import lch_lens as lch
from lch_lens import Span, circuits
from lch_lens.circuits.measuring.experiment import Experiment, baseline_for
from lch_lens.tasks.task_data import Scope, task_data
from tests import oracle, zoo
from tests.browser import opened
from tests.circuits.helpers import QUIET, logits_of, model_of
from tests.judge.forward import Pass
from tests.judge.patching import examples
from tests.sae import corpus
from tests.sae.dictionaries import N_LATENTS, Splicing, named, random_sae
from tests.settings import FIXTURES

pytestmark = QUIET
PARTS = examples("gpt2", 2, shared=(2, 1))
TASK, TOKENS = circuits.Task(*PARTS), zoo.tokens(3, 6)
HOOKS = ["hook_resid_pre", "hook_resid_post", "hook_mlp_out", "attn.hook_z"]
CASES = [
    *((host, name, "standard", hook) for host, name in (("module", "llama"), ("lens", "gpt2")) for hook in HOOKS),
    *(("lens", "gpt2", kind, "hook_mlp_out") for kind in ("topk", "rescaled", "gated", "jumprelu", "abstopk")),
    *(("lens", "gpt2", kind, "hook_resid_pre") for kind in ("pursuit", "layer norm", "rescaled input")),
    *(
        (host, "llama", kind, "mlp.hook_in")
        for host in ("module", "lens")
        for kind in ("transcoder", "skip transcoder")
    ),
    *((host, name, "centroids", "mlp.hook_in") for host in ("module", "lens") for name in ("gpt2", "llama")),
]


@cache
def centroid_sae(name="gpt2"):
    options = {"d_sae": N_LATENTS, "k": 3, "training_tokens": 1000, "progress": False}
    sae = lch.train_sae(model_of("lens", name), corpus.texts(60), Span.mlp(1), **options)
    sae.cfg.metadata.seqpos_slice = None  # The hand-written pass splices it in at every token.
    sae.cfg.metadata.exclude_special_tokens = False
    return sae


def by_hand(name, kind, hook):
    return Splicing(name, centroid_sae(name) if kind == "centroids" else random_sae(kind, hook), hook)


def metric_under(hand, keep, baseline="counterfactual", others=()):
    found = []
    for prompt, other, toward, versus in zip(*PARTS, strict=True):
        values = torch.cat(hand.values(other), dim=1) if baseline == "counterfactual" else 0
        logits = hand.patched(prompt, keep, values, others)
        found.append(logits[toward] - logits[versus])
    return torch.stack(found).mean()


def in_order(table):
    return table.sort_values(["layer", "kind", "index"], ascending=[True, False, True])


@pytest.mark.parametrize(("host", "name", "kind", "hook"), CASES)
def test_effects_are_those_of_patching_by_hand(host, name, kind, hook):
    hand, whole = by_hand(name, kind, hook), torch.ones(N_LATENTS + 1, dtype=torch.float64, requires_grad=True)
    clean = metric_under(hand, whole)
    exact = [(clean - metric_under(hand, keep)).item() for keep in 1 - torch.eye(N_LATENTS + 1)]
    for method, expected in {"exact": exact, "gradient": torch.autograd.grad(clean, whole)[0].tolist()}.items():
        found = circuits.effects(
            model := model_of(host, name), TASK, units=named(hand.sae, model), method=method
        ).to_frame()
        assert in_order(found)["kind"].tolist() == ["latents"] * N_LATENTS + ["error"]
        assert in_order(found)["effect"].tolist() == pytest.approx(expected, abs=2e-4)
    assert sum(abs(effect) > 1e-3 for effect in exact) > 2


@pytest.mark.parametrize("kind", ["topk", "centroids"])
def test_a_gradient_goes_through_a_later_sae_whose_latents_are_partly_patched(kind):
    first, hook = Splicing("gpt2", random_sae(layer=0, seed=1), "hook_resid_pre", 0), "hook_mlp_out"
    second = by_hand("gpt2", kind, "mlp.hook_in" if kind == "centroids" else hook)
    keep = torch.rand(2, N_LATENTS + 1, generator=torch.Generator().manual_seed(0)).double().requires_grad_()
    expected = metric_under(first, keep[0], "zero", [second.edit(keep[1])])
    scope = Scope([second.sae, first.sae], None, False, "zero")
    with task_data(model_of(), TASK, scope, "") as data:
        experiment = Experiment(data, baseline_for(data))
        metrics, slopes = experiment.patcher(data.pairs).gradients(
            zoo.placed(keep.detach(), torch.float32).view(1, 1, 1, -1)
        )
    assert metrics.mean().item() == pytest.approx(expected.item(), abs=1e-4)
    assert slopes.flatten(end_dim=-2).mean(dim=0).tolist() == pytest.approx(
        torch.autograd.grad(expected, keep)[0].flatten().tolist(), abs=2e-4
    )


def test_a_circuit_of_latents_is_found_measured_saved_and_explained(tmp_path):
    model, hand = model_of(), by_hand("gpt2", "topk", "hook_resid_pre")
    circuit = circuits.find(model, TASK, size=3, units=hand.sae, held_out=0)
    table, report = circuit.to_frame(), circuit.evaluate(model, TASK)
    keep = torch.zeros(N_LATENTS + 1)
    keep[table["index"].where(table["kind"] == "latents", N_LATENTS).tolist()] = 1
    is_latent = (torch.arange(N_LATENTS + 1) < N_LATENTS).float()
    whole, kept, empty, without_errors = (
        metric_under(hand, own).item() for own in (0 * keep + 1, keep, 0 * keep, is_latent)
    )
    assert report.faithfulness == pytest.approx((kept - empty) / (whole - empty), abs=1e-3)
    assert report.error_share == pytest.approx((whole - without_errors) / (whole - empty), abs=1e-3)

    circuit.save(tmp_path / "c")
    assert circuits.Circuit.load(tmp_path / "c", saes=hand.sae).evaluate(model, TASK).error == report.error
    for saes in ((), random_sae("topk", seed=5)):
        with pytest.raises(lch.CentroidError, match="SAE"):
            circuits.Circuit.load(tmp_path / "c", saes=saes).evaluate(model, TASK)
    with pytest.raises(lch.CentroidError, match=r"lch\.sae\.load"):
        circuits.Circuit.load(tmp_path / "c", saes="a folder")


@pytest.mark.parametrize("several", [list, tuple, set])
def test_named_kinds_stay_beside_an_sae(several):
    units = several(["heads", random_sae("topk", "hook_mlp_out", 0)])
    assert circuits.Circuit([("latents", 0, 1)], units).units == ["heads", "latents", "error"]


def test_a_table_of_latents_goes_only_with_their_own_saes():
    saes = [random_sae("topk", "hook_mlp_out", layer, seed=layer) for layer in (0, 2)]
    table = circuits.effects(model_of(), TASK, units=saes, method="gradient").top(1000).query("layer == 0")
    assert len(circuits.Circuit(table, units=saes[0])) == len(table)
    for other in (saes[1], random_sae("topk", "hook_mlp_out", 0, seed=5)):
        with pytest.raises(lch.CentroidError, match="aren't the SAEs"):
            circuits.Circuit(table, units=other)


@pytest.mark.parametrize("kind", ["standard", "centroids"])
def test_latents_are_scaled_during_generation(kind):
    model, hand = model_of("module"), by_hand("gpt2", kind, "mlp.hook_in" if kind == "centroids" else "hook_mlp_out")
    table = circuits.effects(model, TASK, units=named(hand.sae, model)).to_frame().query("kind == 'latents'")[:2]
    keep, prompt = torch.ones(N_LATENTS + 1), zoo.placed(TOKENS[:1])
    keep[table["index"].tolist()] = 5
    with circuits.Circuit(table, units=hand.sae, baseline="zero").scaled(model, 5):
        options = {"output_logits": True, "return_dict_in_generate": True, "min_new_tokens": 3}
        found = model.generate(prompt, max_new_tokens=3, do_sample=False, **options)
    expected = hand.patched(found.sequences[0, :-1].cpu(), keep)
    assert found.logits[-1][0].tolist() == pytest.approx(expected.tolist(), abs=1e-3)
    assert not torch.allclose(logits_of(model(found.sequences[:, :-1]))[0, -1], found.logits[-1][0], atol=1e-2)


def test_a_graph_of_latents_beside_heads_adds_up_and_its_page_has_their_examples(tmp_path):
    model, saes = model_of(), [random_sae("topk", "hook_mlp_out", layer) for layer in (0, 2)]
    graph = circuits.trace(model, zoo.PROMPTS[0], size=16, units=["heads", *saes], reference=corpus.texts(8))
    nodes = graph.nodes[graph.nodes["kind"] != "tokens"]
    assert {"latents", "heads"} <= set(nodes["kind"])
    outgoing = graph.edges.groupby("source")["effect"].sum().reindex(nodes.index)
    assert (outgoing + nodes["rest"]).tolist() == pytest.approx(nodes["effect"].tolist(), abs=1e-4)
    graph.save(tmp_path / "g")
    again = circuits.Graph.load(tmp_path / "g", saes=saes)
    with graph.knockout(model):
        removed = model(zoo.PROMPTS[0])
    with again.knockout(model):
        assert torch.equal(model(zoo.PROMPTS[0]), removed)
    assert not torch.allclose(model(zoo.PROMPTS[0]), removed)
    lch.plots.write_graph_page(tmp_path / "g.html", again)
    with opened(tmp_path / "g.html") as page:
        page.get_by_role("button", name="All nodes").click()
        page.locator(".unit", has_text="latent").first.click()
        assert page.locator("#panel mark").count()


def test_a_circuit_of_latents_is_explained():
    model, sae = model_of(), random_sae("topk", "hook_mlp_out", 0)
    circuit = circuits.find(model, TASK, size=8, units=["heads", sae], held_out=0)
    assert "latents" in set(circuit.to_frame()["kind"])
    assert len(circuit.explain(model, TASK, reference=corpus.texts(8)).edges)


# ---- The decoder of a centroid SAE


def test_the_decoder_is_the_least_squares_one():
    sae, tokens = centroid_sae(), zoo.tokens(300, 8)
    own = type(sae).from_dict(sae.cfg.to_dict())
    own.load_state_dict(sae.state_dict())
    lch.sae.fit_decoder(own, model_of(), tokens, batch_size=100)
    hand = Splicing("gpt2", own, "mlp.hook_in")
    x, y = (
        each.detach().view(2400, -1)
        for each in oracle.trace(oracle.model("gpt2"), tokens, *oracle.paths("gpt2", "mlp", 1))
    )
    codes = hand.dictionary.encode(x, hand.model).detach()
    design = torch.nn.functional.pad(codes.cpu().double(), (0, 1), value=1)
    best = (design @ torch.linalg.lstsq(design, y).solution - y).square().sum()
    assert (
        best
        <= (hand.dictionary.decode(y, codes) - y).square().sum()
        < 1.001 * best
        < 0.95 * (y - y.mean(0)).square().sum()
    )


def test_a_decoder_is_added_to_an_earlier_folder_which_saelens_still_loads(tmp_path):
    """The kept SAE's decoder was fitted on these texts."""
    kept = lch.sae.load(FIXTURES / "output-decoder-1")
    folder = shutil.copytree(FIXTURES / "output-decoder-1", tmp_path / "sae", ignore=shutil.ignore_patterns("output*"))
    with pytest.raises(lch.CentroidError, match="fit_decoder"):
        circuits.effects(model_of(), TASK, units=lch.sae.load(folder))
    lch.sae.fit_decoder(folder, model_of(), corpus.texts(40))
    torch.testing.assert_close(lch.sae.load(folder).W_out, kept.W_out, atol=1e-3, rtol=1e-2)
    assert torch.equal(SAE.load_from_disk(folder).W_dec, kept.W_dec)


def test_train_sae_saves_the_decoder_and_both_of_its_saes_are_units(tmp_path):
    options = {"d_sae": 8, "k": 2, "training_tokens": 256, "activations": True, "out": tmp_path}
    trained = lch.train_sae(model_of(), corpus.texts(30), Span.mlp(1), **options)
    assert torch.equal(lch.sae.load(tmp_path).W_out, trained.W_out)
    hand = Splicing("gpt2", lch.sae.load(tmp_path / "activations"), "hook_mlp_out")
    off = 1 - torch.eye(9)[:8]
    expected = [(metric_under(hand, off[0] * 0 + 1) - metric_under(hand, keep)).item() for keep in off]
    found = circuits.effects(model_of(), TASK, units=hand.sae, method="exact").to_frame()
    assert in_order(found)["effect"][:8].tolist() == pytest.approx(expected, abs=2e-4)


# ---- Latents' effects


@pytest.mark.parametrize(
    ("kind", "hook"), [("abstopk", "hook_mlp_out"), ("standard", "attn.hook_z"), ("transcoder", "mlp.hook_in")]
)
def test_latent_effects_switches_off_the_latents_that_matter_most(kind, hook):
    hand = by_hand("gpt2", kind, hook)
    whole = metric_under(hand, torch.ones(N_LATENTS + 1), "zero")
    exact = torch.stack([whole - metric_under(hand, keep, "zero") for keep in 1 - torch.eye(N_LATENTS + 1)[:-1]])
    table = lch.sae.latent_effects(hand.sae, model_of(), TASK, 2)
    assert table["latent"].tolist() == exact.abs().argsort(descending=True)[:2].tolist()
    assert table["effect"].tolist() == pytest.approx(exact[table["latent"].tolist()].tolist(), abs=2e-4)


@cache
def signed_sae():
    random_sae("abstopk")
    options = {"architecture": "abstopk", "d_sae": 12, "k": 3, "training_tokens": 2000}
    return lch.train_sae(model_of(), corpus.texts(60), Span.mlp(1), **options)


def test_a_negative_latent_is_ranked_and_switched_off():
    model, sae = model_of(), signed_sae()
    codes = Splicing("gpt2", sae, "mlp.hook_in").values(TOKENS[0])[0]
    position, latent = divmod(int(codes.argmin()), 12)
    top = lch.sae.encode(sae, model, TOKENS[:1]).top(latent, 6)
    assert top["value"].abs().is_monotonic_decreasing
    assert top["value"].min() == pytest.approx(codes.min().item(), abs=1e-3)
    with lch.sae.steer(sae, model, latent, 0, pos=position) as steering:
        model(zoo.placed(TOKENS[:1]))
    assert steering.to_frame()[["before", "after"]].iloc[0].tolist() == pytest.approx([codes.min().item(), 0], abs=1e-3)


def test_steering_blocks_nest():
    model, sae = model_of(), centroid_sae()
    with lch.sae.steer(sae, model, 0, 0, pos=1) as outer, lch.sae.steer(sae, model, 1, 0, pos=2) as inner:
        model(zoo.placed(TOKENS))
    assert [len(own.to_frame()) for own in (outer, inner)] == [3, 3]


def test_matching_pursuit_is_not_steered():
    random_sae("pursuit")
    options = {"d_sae": 8, "training_tokens": 128, "sae_options": {"max_iterations": 2}}
    sae = lch.train_sae(model_of(), corpus.texts(20), Span.mlp(1), architecture="matching_pursuit", **options)
    with pytest.raises(lch.CentroidError, match="Pursuit"):
        lch.sae.latent_neurons(sae, model_of(), zoo.PROMPTS, 0)


# ---- An SAE's metadata


@pytest.mark.parametrize("prepend_bos", [False, True])
def test_texts_are_tokenised_as_the_sae_was_trained(prepend_bos):
    model, hand = model_of(), Splicing("gpt2", random_sae(prepend_bos=prepend_bos), "hook_resid_pre")
    tokens = model.to_tokens(zoo.PROMPTS[0], prepend_bos=prepend_bos)[0].cpu()
    expected = hand.values(tokens)[0][int(prepend_bos) :].float()
    torch.testing.assert_close(
        lch.sae.encode(hand.sae, model, zoo.PROMPTS[:1]).dense(), expected.cpu(), atol=1e-4, rtol=0
    )


def test_an_sae_of_centred_weights_reads_a_raw_model_as_it_would_its_own_and_the_reverse_is_refused():
    own, centred = (
        model_of("processed bridge" if zoo.LENS > 2 else "processed hooked"),
        {"center_writing_weights": True},
    )
    sae = random_sae(model_from_pretrained_kwargs=centred)
    expected = sae.encode(own.run_with_cache(zoo.placed(TOKENS))[1]["blocks.1.hook_resid_pre"]).flatten(end_dim=1)
    for model in (own, model_of(), model_of("module")):
        torch.testing.assert_close(
            lch.sae.encode(named(sae, model), model, TOKENS).dense(), expected.cpu(), atol=1e-4, rtol=0
        )
    with pytest.raises(lch.ProcessedWeightsError, match="centred"):
        lch.sae.encode(random_sae(), own, TOKENS)


@pytest.mark.parametrize(("kind", "hook"), [("transcoder", "mlp.hook_in"), ("standard", "attn.hook_z")])
def test_explained_variance_is_of_what_the_sae_predicts(kind, hook):
    hand = by_hand("gpt2", kind, hook)
    predicted = Pass(hand.model, TOKENS[0]).seen[hand.dictionary.writes]
    expected = 1 - hand.values(TOKENS[0])[1].square().sum() / (predicted - predicted.mean(dim=0)).square().sum()
    assert lch.sae.encode(hand.sae, model_of(), TOKENS[:1]).explained_variance == pytest.approx(
        expected.item(), rel=1e-3
    )


def test_the_codes_of_an_sae_in_training_do_not_depend_on_the_batch():
    sae = random_sae("in training")
    sae.topk_threshold.fill_(0.3)
    alone, together = (lch.sae.encode(sae, model_of(), TOKENS, batch_size=size).dense() for size in (1, 3))
    torch.testing.assert_close(alone, together, atol=1e-4, rtol=0)
    assert alone.count_nonzero() not in (0, 2 * len(alone))


def test_a_graphs_reference_has_the_bos_that_its_sae_was_trained_with():
    model = model_of()
    sae = named(random_sae(prepend_bos=False), model)
    options = {"size": 4, "units": sae, "reference": corpus.texts(8), "check": False}
    by_default = circuits.trace(model, zoo.PROMPTS[0], **options)
    without_bos = circuits.trace(model, zoo.PROMPTS[0], prepend_bos=False, **options)
    assert by_default.nodes["baseline"].tolist() == without_bos.nodes["baseline"].tolist()
