"""`sae.evaluate`, against splicing by hand with torch's hooks, and against SAELens's own evaluation."""

import inspect
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sae_lens.evals import EvalConfig, get_recons_loss, run_evals
from sae_lens.training.activation_scaler import ActivationScaler
from scipy import stats
from torch import nn
from torch.nn import functional

import lch_lens as lch
from lch_lens import CentroidError, DataError, Span
from lch_lens.latents.dictionary import for_inference
from lch_lens.sae.evaluating import spliced_passes
from tests import zoo
from tests.circuits.helpers import model_of
from tests.sae.dictionaries import KINDS, N_LATENTS, dictionary_for, named, random_sae

BOS = 0
TOKENS = functional.pad(zoo.tokens(5, 7), (1, 0), value=BOS)
TEXTS = [row[:length] for row, length in zip(TOKENS, (8, 3, 6, 2, 8), strict=True)]
FIGURES = ["kl", "loss_recovered", "loss_recovered_zero", "explained_variance", "l0", "dead"]
PLAIN = zoo.plain("gpt2")


def evaluate(sae, model, data=TEXTS, **options):
    return lch.sae.evaluate(named(sae, model), model, data, progress=False, **options)


def figures(report, names=FIGURES):
    return {name: getattr(report, name) for name in names}


def run_sae(sae, mlp_input, mlp_output):
    """Return an SAE's codes and output for GPT-2's MLP 1."""
    if hasattr(sae, "W_out"):
        with torch.enable_grad():
            x = mlp_input.clone().requires_grad_()
            (centroids,) = torch.autograd.grad(PLAIN.transformer.h[1].mlp(x).sum(), x)
        codes = sae.encode(centroids.to(sae.W_dec))
        return codes.cpu(), (codes @ sae.W_out + sae.b_out).cpu()
    x = (mlp_input if hasattr(sae.cfg, "d_out") else mlp_output).to(sae.W_dec)
    output = sae(x)
    return sae.encode(x).cpu(), output.cpu()


@torch.no_grad()
def sums_by_hand(sae, texts=TEXTS):
    """Splice an SAE into MLP 1 after BOS, one text at a time. Return each text's sums, and which latents ever fire."""
    mlp = PLAIN.transformer.h[1].mlp

    def log_probs(text, replacement):
        with mlp.register_forward_hook(lambda _, __, y: torch.cat([y[:, :1], replacement.expand_as(y[:, 1:])], dim=1)):
            return PLAIN(text[None]).logits[0, 1:].double().log_softmax(dim=-1)

    seen = []
    with mlp.register_forward_hook(lambda _, x, y: seen.append((x[0][0, 1:], y[0, 1:]))):
        for text in texts:
            PLAIN(text[None])
    mean = torch.cat([y for _, y in seen]).mean(dim=0)
    sums, fired = [], 0
    for text, (x, y) in zip(texts, seen, strict=True):
        codes, output = run_sae(sae, x, y)
        runs = {"loss": y, "spliced": output, "mean": mean, "zero": 0 * mean}
        runs = {name: log_probs(text, replacement) for name, replacement in runs.items()}
        row = {name: -run[torch.arange(len(text) - 2), text[2:]].sum() for name, run in runs.items()}
        row["kl"] = (runs["loss"].exp() * (runs["loss"] - runs["spliced"])).sum()
        row |= {"error": (y - output).square().sum(), "variance": (y - mean).square().sum()}
        sums.append(row | {"firings": codes.count_nonzero(), "tokens": len(y)})
        fired = fired + (codes != 0).sum(dim=0)
    return {name: np.array([float(row[name]) for row in sums]) for name in sums[0]}, fired > 0


def by_hand(sae, texts=TEXTS):
    sums, fires = sums_by_hand(sae, texts)
    total = {name: values.sum() for name, values in sums.items()}
    return {
        "kl": total["kl"] / total["tokens"],
        "loss_recovered": (total["mean"] - total["spliced"]) / (total["mean"] - total["loss"]),
        "loss_recovered_zero": (total["zero"] - total["spliced"]) / (total["zero"] - total["loss"]),
        "explained_variance": 1 - total["error"] / total["variance"],
        "l0": total["firings"] / total["tokens"],
        "dead": 1 - float(fires.double().mean()),
    }


def sae_of(kind):
    if kind == "centroids":
        return dictionary_for(model_of(), "gpt2", kind).sae
    return random_sae(kind, "mlp.hook_in" if "transcoder" in kind else "hook_mlp_out")


@pytest.mark.parametrize(
    ("host", "kind"), [*(("module", kind) for kind in KINDS), ("lens", "skip transcoder"), ("lens", "centroids")]
)
def test_the_figures_are_those_of_splicing_by_hand(host, kind):
    sae = sae_of(kind)
    report = evaluate(sae, model_of(host))
    assert figures(report) == pytest.approx(by_hand(for_inference(sae)), rel=1e-4, abs=1e-5)
    assert (report.n_examples, report.n_tokens, report.reason) == (5, 22, None)


@pytest.mark.parametrize("hook", ["hook_resid_post", "attn.hook_z"])
def test_the_figures_are_those_of_saelens(hook):
    model = model_of()
    sae = random_sae("topk", hook)
    sae.b_enc.data[0] = -100
    tokens = zoo.placed(TOKENS)
    store = SimpleNamespace(get_batch_tokens=lambda _: tokens, store_batch_size_prompts=5, context_size=8)
    store.reset_input_dataset = lambda: None  # An older SAELens calls it.
    wanted = ["kl", "ce_loss", "sparsity_metrics", "variance_metrics", "featurewise_density_statistics"]
    config = EvalConfig(
        n_eval_reconstruction_batches=1, n_eval_sparsity_variance_batches=1, **{f"compute_{x}": True for x in wanted}
    )
    groups, by_latent = run_evals(sae, store, model, ActivationScaler(), config, exclude_special_tokens=[BOS])
    theirs = {name: value for group in groups.values() for name, value in group.items()}
    expected = {
        "kl": theirs["kl_div_with_sae"],
        "loss": theirs["ce_loss_without_sae"],
        "loss_spliced": theirs["ce_loss_with_sae"],
        "loss_zero": theirs["ce_loss_with_ablation"],
        "loss_recovered_zero": theirs["ce_loss_score"],
        "explained_variance": theirs["explained_variance"],
        "l0": theirs["l0"],
        "dead": by_latent["feature_density"].count(0) / N_LATENTS,
    }
    if "masked_fill" not in inspect.getsource(get_recons_loss):  # An older SAELens zeroes the excluded tokens too.
        del expected["loss_zero"], expected["loss_recovered_zero"]
    assert expected["dead"] > 0
    assert figures(evaluate(sae, model, TOKENS), expected) == pytest.approx(expected, rel=1e-4, abs=1e-5)


def test_intervals_are_over_texts():
    sae = sae_of("topk")
    sums, _ = sums_by_hand(sae)
    report = evaluate(sae, model_of())
    half_width = stats.t.ppf(0.975, 4) * stats.sem(sums["kl"] - report.kl * sums["tokens"]) / sums["tokens"].mean()
    expected = report.kl * np.exp(np.array([-1, 1]) * half_width / report.kl)
    assert report.intervals["kl"] == pytest.approx(expected, rel=1e-3)
    assert all(low <= getattr(report, name) <= high for name, (low, high) in report.intervals.items())
    assert list(report.intervals) == FIGURES
    assert all(math.isnan(low) for low, _ in evaluate(sae, model_of(), TEXTS[:1]).intervals.values())
    assert "mlp_out of layer 1 (22 tokens in 5 examples)" in repr(report)


def test_small_passes_and_padded_tokens_give_the_same_figures(monkeypatch):
    sae, model = sae_of("standard"), model_of()
    expected = pytest.approx(figures(evaluate(sae, model)), rel=1e-4, abs=1e-5)
    mask = torch.arange(8) < torch.tensor([len(text) for text in TEXTS])[:, None]
    assert figures(evaluate(sae, model, {"input_ids": TOKENS, "attention_mask": mask.long()})) == expected
    monkeypatch.setattr(spliced_passes, "_MOST_TOKENS", 5)  # A longer text's logits then take two passes.
    monkeypatch.setattr(spliced_passes, "_LOGITS_AT_ONCE_ON_CPU", 2 * len(zoo.VOCAB))
    monkeypatch.setattr(spliced_passes, "_VALUES_AT_ONCE", 3 * N_LATENTS)
    assert figures(evaluate(sae, model)) == expected


def test_a_long_text_is_split_or_cut_and_short_ones_can_be_packed():
    sae, model = sae_of("standard"), model_of()
    long = functional.pad(zoo.tokens(1, 20)[0], (1, 0), value=BOS)
    pieces = [long[: zoo.N_CTX], torch.cat([long[:1], long[zoo.N_CTX :]])]
    assert evaluate(sae, model, [long]).kl == pytest.approx(by_hand(sae, pieces)["kl"], rel=1e-4)
    assert evaluate(sae, model, [long], max_tokens=6).kl == pytest.approx(by_hand(sae, [long[:6]])["kl"], rel=1e-4)
    sae.cfg.metadata.context_size = 8
    with pytest.warns(UserWarning, match="Pass pack=8"):
        packed = evaluate(sae, model, pack=16)
    assert (packed.n_examples, packed.n_tokens) == (2, 22)


@pytest.mark.parametrize("n_outputs", [4, 1])
def test_a_model_without_a_loss_gets_what_can_be_had(n_outputs):
    net = zoo.randomised(nn.Sequential(nn.Linear(6, 12), nn.ReLU(), nn.Linear(12, 10), nn.Linear(10, n_outputs)))
    net, x = zoo.placed(net, torch.float32), zoo.placed(zoo.noise(20, 6), torch.float32)
    sae = lch.train_sae(net, x, Span.mlp(0), d_sae=8, k=2, training_tokens=64, held_out=0, progress=False)
    report = lch.sae.evaluate(sae, net, x)

    leaf = x.clone().requires_grad_()
    actual = net[:3](leaf)
    spliced = sae.encode(torch.autograd.grad(actual.sum(), leaf)[0]) @ sae.W_out + sae.b_out
    explained = 1 - (actual - spliced).square().sum() / (actual - actual.mean(dim=0)).square().sum()
    kl = functional.kl_div(net[3](spliced).log_softmax(dim=-1), net(x).softmax(dim=-1), reduction="batchmean")
    assert report.explained_variance == pytest.approx(explained.item(), abs=1e-4)
    assert report.kl == (pytest.approx(kl.item(), abs=1e-6) if n_outputs > 1 else None)
    assert (report.loss_recovered, report.loss_recovered_zero, report.loss) == (None, None, None)
    assert ("There is no loss" if n_outputs > 1 else "There is no KL or loss") in repr(report)


def test_only_the_tokens_that_the_sae_covers_are_spliced_and_scored():
    sae = random_sae("standard", "hook_mlp_out", seqpos_slice=(1, 3))
    report = evaluate(sae, model_of())
    expected = by_hand(sae, [text[:3] for text in TEXTS])
    assert report.n_tokens == 9
    for name in ("kl", "explained_variance", "l0"):
        assert getattr(report, name) == pytest.approx(expected[name], rel=1e-4)


def test_a_single_token_has_neither_loss_nor_variance():
    report = evaluate(sae_of("standard"), model_of(), [TOKENS[0, :2]])
    assert report.kl > 0
    assert (report.loss_recovered, report.explained_variance) == (None, None)
    assert "no token that the SAE covers has a next token" in report.reason


def test_bad_input_is_refused():
    sae, model = sae_of("standard"), model_of()
    with pytest.raises(DataError, match="an iterator can be read once"):
        evaluate(sae, model, iter(TEXTS))
    with pytest.raises(DataError, match="covers none"):
        evaluate(sae, model, [TOKENS[0, :1]])
    with pytest.raises(CentroidError, match="first argument is an SAE"):
        lch.sae.evaluate(model, sae, TEXTS)
    spoil = model.get_submodule("blocks.1.mlp").register_forward_hook(lambda _, __, output: output * math.inf)
    with spoil, pytest.raises(CentroidError, match="no finite evaluation"):
        evaluate(sae, model)
