"""A trained SAE is never lost, and its decoder to the MLP's output stays right."""

import copy

import pytest
import torch
from sae_lens import SAE, SAETrainer

import lch_lens as lch
from lch_lens import Span, circuits
from lch_lens.sae.sparse_regression import SparseRegression
from lch_lens.sae.training import finishing
from tests import zoo
from tests.circuits.helpers import QUIET
from tests.settings import assert_close

pytestmark = QUIET
SPAN, TEXTS = Span.mlp(1), zoo.tokens(40, 8)
SMALL = {"d_sae": 16, "training_tokens": 256, "progress": False}


def fail(*_, **__):
    raise MemoryError


@pytest.mark.parametrize(("step", "overwrite"), [("fit_decoder_to_rows", False), ("held_out_reports", True)])
def test_a_run_that_fails_after_training_is_completed_by_the_same_call(step, overwrite, tmp_path, monkeypatch):
    model, options = zoo.shared("module"), SMALL | {"activations": True, "overwrite": overwrite}
    whole = lch.train_sae(model, TEXTS, SPAN, out=tmp_path / "whole", **options)
    with monkeypatch.context() as patch:
        patch.setattr(finishing, step, fail)
        with pytest.raises(MemoryError), pytest.warns(UserWarning, match="is saved"):
            lch.train_sae(model, TEXTS, SPAN, out=tmp_path / "cut", **options)
    assert torch.equal(SAE.load_from_disk(tmp_path / "cut").W_dec, whole.W_dec.cpu())
    monkeypatch.setattr(SAETrainer, "step", fail)
    lch.train_sae(model, TEXTS, SPAN, out=tmp_path / "cut", **options)
    for name in ("cfg.json", "activations/cfg.json"):
        assert (tmp_path / "cut" / name).read_text("utf-8") == (tmp_path / "whole" / name).read_text("utf-8")
    assert torch.equal(lch.sae.load(tmp_path / "cut").W_out, whole.W_out.cpu())
    (tmp_path / "cut" / "output_decoder.safetensors").unlink()
    lch.train_sae(model, TEXTS, SPAN, out=tmp_path / "cut", **options | {"overwrite": False})
    assert torch.equal(lch.sae.load(tmp_path / "cut").W_out, whole.W_out.cpu())


def test_without_a_folder_the_sae_is_still_returned(monkeypatch):
    monkeypatch.setattr(finishing, "fit_decoder_to_rows", fail)
    with pytest.warns(UserWarning, match="MemoryError"):
        sae = lch.train_sae(zoo.shared("module"), TEXTS, SPAN, **SMALL)
    assert len(lch.sae.encode(sae, zoo.shared("module"), zoo.placed(TEXTS))) > 0


def test_an_sae_too_wide_for_normal_equations_gets_its_decoder(tmp_path):
    """They would take 13 GB."""
    options = SMALL | {"d_sae": 40_000, "training_tokens": 64, "held_out": 0}
    lch.train_sae(zoo.shared("module"), TEXTS[:8], SPAN, out=tmp_path, **options)
    assert lch.sae.load(tmp_path).W_out.shape == (40_000, zoo.D_MODEL)


def test_the_regression_is_the_ridge_solution():
    """There are several blocks, a latent that is always on, a dead one, and targets far from zero or constant."""
    codes = (zoo.noise(9000, 12) - 1).relu().double()
    codes[:, 0] += 30
    codes[:, 1] = 0
    targets = codes @ zoo.noise(12, 3, seed=2).double() + zoo.noise(9000, 3, seed=3) + 1000
    targets[:, 0] = 5
    regression = SparseRegression(12)
    for part, target in zip(codes.split(700), targets.split(700), strict=True):
        regression.add(zoo.placed(part), target)
    weight, bias = regression.solve()
    design = torch.nn.functional.pad(codes, (0, 1), value=1)
    penalty = torch.tensor([codes[codes != 0].square().mean()] * 12 + [0]).diag()
    expected = design @ torch.linalg.solve(design.T @ design + penalty, design.T @ targets)
    torch.testing.assert_close(codes @ weight.cpu().double() + bias.cpu(), expected, atol=1e-2, rtol=0)


@pytest.mark.parametrize("architecture", ["standard", "jumprelu", "gated"])
def test_a_fold_leaves_the_latents_effects_unchanged_or_is_refused(architecture):
    model = zoo.shared("module", "gpt2", torch.float32)
    sae = lch.train_sae(model, TEXTS, SPAN, architecture=architecture, held_out=0, **SMALL)

    def logits_without_some_latents(sae):
        with circuits.Circuit([("latents", 1, latent) for latent in range(8)], units=sae).scaled(model, 0):
            return model(zoo.placed(TEXTS[:2])).logits

    before, rescaled = logits_without_some_latents(sae), copy.deepcopy(sae)
    assert (before - model(zoo.placed(TEXTS[:2])).logits).abs().max() > 0.01
    assert (sae.W_dec.norm(dim=-1) - 1).abs().max() > 0.1
    sae.fold_W_dec_norm()
    assert_close(logits_without_some_latents(sae), before, torch.float32)
    logits_without_some_latents(sae.to(torch.bfloat16))
    rescaled.fold_activation_norm_scaling_factor(1.1)
    with pytest.raises(lch.CentroidError, match="fit_decoder"):
        logits_without_some_latents(rescaled)
    logits_without_some_latents(lch.sae.fit_decoder(rescaled, model, zoo.placed(TEXTS)))


def test_a_batch_topk_sae_has_about_k_latents_in_use():
    model = zoo.shared("module")
    sae = lch.train_sae(model, TEXTS, SPAN, architecture="batchtopk", k=4, **SMALL | {"d_sae": 64})
    assert lch.sae.encode(sae, model, zoo.placed(zoo.tokens(40, 8, seed=4))).report()["l0"] == pytest.approx(4, abs=0.5)
