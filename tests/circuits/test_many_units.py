"""Calls by position at a large model's size. The limits are lowered, so that a tiny model's units count as many."""

import math
import pickle
from functools import partial

import pytest
import torch

import lch_lens as lch
from lch_lens import circuits
from lch_lens.engine.attention import Pattern
from lch_lens.engine.batch import Batch
from lch_lens.engine.forward import run
from lch_lens.models import anatomy_of
from lch_lens.patching.totals import EffectTotals
from tests import zoo
from tests.accelerator import Accelerator
from tests.circuits.helpers import QUIET, task_and_judge
from tests.judge.patching import BOTH, Hook, units_in
from tests.settings import assert_close

pytestmark = QUIET
N_UNITS = zoo.N_LAYERS * zoo.D_MLP


@pytest.fixture(autouse=True)
def low_limits(monkeypatch):
    monkeypatch.setattr("lch_lens.patching.totals._ENTRIES_AT_ONCE", 400)
    monkeypatch.setattr("lch_lens.patching.totals._MOST_IN_FLOAT64", 100)
    monkeypatch.setattr("lch_lens.engine.state.blending._FEWEST_ENTRIES_TO_FACTOR", 0)
    monkeypatch.setattr("lch_lens.circuits.fitting.fitter._FEWEST_CANDIDATES", 20)
    monkeypatch.setattr("lch_lens.circuits.fitting.fitter._MOST_STEPS", 1)
    monkeypatch.setattr("lch_lens.circuits.measuring.effect_table._POSITIONS_AT_ONCE", 1)


def long_task(n_pairs):
    tokens = zoo.tokens(2 * n_pairs, zoo.N_CTX)
    return circuits.Task(tokens[:n_pairs], tokens[n_pairs:], toward=3, versus=4)


def test_totals_in_float32_keep_a_small_spread_about_a_large_mean_and_rank_ties_in_order():
    effects = (1000 + zoo.noise(6, 900)).float()
    effects[:, [7, 450, 460, 899]] = -2000
    effects[:3, 500:] = 0
    totals = EffectTotals()
    for batch in (effects[:1, :500], effects[3:], effects[1:3, :500]):
        totals.add(batch.clone())
    assert totals.means.dtype == torch.float32
    assert totals.mean == pytest.approx(effects.double().mean(dim=0).numpy(), rel=1e-6)
    assert totals.stderr == pytest.approx(effects.double().std(dim=0).numpy() / math.sqrt(6), rel=1e-3)
    assert totals.largest(2).indices.tolist() == [7, 450]


def test_the_top_rows_the_exact_ones_and_the_map_are_brute_forces():
    task, judge = task_and_judge("llama")
    model = zoo.shared("module", "llama", torch.float32)
    expected = judge.gradients(1).mean(dim=0)
    found = circuits.effects(model, task, BOTH, method="gradient", by_position=True, batch_size=1)
    found = pickle.loads(pickle.dumps(found))
    for sign, scores in (("positive", expected), ("negative", -expected), (None, expected.abs())):
        largest = scores.flatten().topk(5).indices
        assert_close(torch.tensor(found.top(5, sign=sign)["effect"]), expected.flatten()[largest], torch.float32)
        assert found.top(5, sign=sign)["position"].tolist() == (largest // expected.shape[1]).tolist()
    of_neurons = expected.unflatten(1, (zoo.N_LAYERS, -1))[..., -zoo.D_MLP :].sum(dim=-1)
    assert_close(torch.tensor(lch.plots.effect_map(found).data[1].z), of_neurons.T, torch.float32)

    top = circuits.effects(model, task, BOTH, method="exact", by_position=True, n_exact=3).top(3)
    falls = [(judge.values(judge.mask(1)) - judge.values(judge.mask(1, [unit]))).mean() for unit in units_in(top)]
    assert top["exact"].all()
    assert_close(torch.tensor(top["effect"]), torch.stack(falls), torch.float32)


def test_neurons_that_a_hook_changed_behind_autograds_back_are_not_taken_for_the_product_of_their_factors():
    model = zoo.placed(zoo.plain("llama"), torch.float32)

    def shift(_, args):
        args[0].data.add_(1)

    model.model.layers[1].mlp.down_proj.register_forward_pre_hook(shift)
    task, judge = task_and_judge("llama", 1, baseline="zero", hooks=[Hook(("neurons", 1), lambda live: live + 1)])
    found = circuits.effects(model, task, BOTH, "zero", "gradient", by_position=True).to_frame()
    assert_close(torch.tensor(found["effect"]), judge.gradients(1).flatten(), torch.float32)


class HostWatch(Accelerator):
    """Notes the largest tensor that is made on the host."""

    largest = 0

    def _placed(self, tensor, name, operands, device):
        tensor = super()._placed(tensor, name, operands, device)
        if device is None and not tensor.is_meta:
            self.largest = max(self.largest, tensor.numel())
        return tensor


CALLS = {
    "effects": lambda model: circuits.effects(model, long_task(2), method="exact", by_position=True, n_exact=2).top(),
    "map": lambda model: lch.plots.effect_map(circuits.effects(model, long_task(1), n_steps=1, by_position=True)),
    "find": lambda model: circuits.find(model, long_task(1), 1, by_position=True, held_out=0, goal="keep"),
    "trace": lambda model: circuits.trace(
        model, zoo.tokens(1, zoo.N_CTX)[0], size=2, reference=zoo.tokens(1, 3).to(model.device)
    ),
}


@pytest.mark.filterwarnings("ignore:With .* steps")
@pytest.mark.parametrize("call", CALLS)
def test_no_tensor_on_the_host_has_every_unit_at_every_position(call):
    model = zoo.plain("llama")
    with HostWatch(model) as watch:
        CALLS[call](model)
    assert 0 < watch.largest < N_UNITS * zoo.N_CTX


def most_bytes_saved(model, call):
    """Return the most memory that autograd kept for one backward pass, apart from the weights."""
    weights = {weight.untyped_storage().data_ptr() for weight in model.parameters()}
    saved, peaks = {}, []

    def pack(tensor):
        if tensor.untyped_storage().data_ptr() not in weights:
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    def unpack(tensor):
        peaks.append(sum(saved.values()))
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        call()
    return peaks[0]


def test_effects_by_position_keep_little_more_than_a_backward_pass_with_frozen_weights():
    model = zoo.plain("llama", "sdpa")
    effects = partial(circuits.effects, model, long_task(1), BOTH, "zero", "gradient", by_position=True)
    effects()  # A first use checks the model, with passes of its own.
    ours = most_bytes_saved(model, effects)
    assert all(weight.requires_grad for weight in model.parameters())
    embeddings = model.requires_grad_(False).get_input_embeddings()(zoo.tokens(1, zoo.N_CTX)).requires_grad_()
    assert ours < 1.1 * most_bytes_saved(model, lambda: model(inputs_embeds=embeddings).logits[0, -1, 3].backward())


def test_weights_are_thawed_as_they_were_after_an_error():
    model = zoo.plain("llama")
    model.model.norm.requires_grad_(False)
    before = [weight.requires_grad for weight in model.parameters()]
    with pytest.raises(lch.CentroidError, match="KL divergence is flat"):
        circuits.effects(model, circuits.Task(zoo.tokens(seed=1), zoo.tokens(seed=2), metric="kl"), method="gradient")
    assert [weight.requires_grad for weight in model.parameters()] == before


@pytest.mark.parametrize("n_padded", [0, 2])
def test_a_few_rows_of_fused_attention_are_those_of_the_whole_pattern(n_padded):
    tokens, mask = zoo.tokens(2, 6), torch.ones(2, 6, dtype=torch.long)
    mask[0, :n_padded] = 0
    expected = zoo.plain("llama")(tokens, attention_mask=mask, output_attentions=True).attentions[1]
    anatomy = anatomy_of(zoo.plain("llama", "sdpa"))
    heads, queries = [1, 0, 1], [5, 3, 2]
    read = Pattern(anatomy.locate(lch.Span.attn(1)), (heads, queries))
    found = run(anatomy, Batch(tokens, {"attention_mask": mask}), {"rows": read})["rows"]
    assert_close(found, expected[:, heads, queries].detach(), torch.float32)
