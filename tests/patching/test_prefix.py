"""A pair's shared first tokens are run once, and nothing changes for it."""

import pytest
import torch

from lch_lens import circuits
from lch_lens.engine import logits
from tests import zoo
from tests.circuits.helpers import QUIET, figures, model_of, task_and_judge, widths_seen
from tests.judge.edits import Hook
from tests.judge.patching import BOTH, units_in
from tests.settings import assert_close

pytestmark = QUIET
SHARED = (3, 1, 2, 4)  # Of 5, 4, 3 and 5 tokens.
UNITS = [("heads", 0, 1, 3), ("neurons", 0, 5, 2), ("heads", 1, 0, 4), ("neurons", 1, 7, 1), ("neurons", 2, 9, 4)]
MODELS = [
    *((host, name) for host in ("module", "bridge", "hooked") for name in ("gpt2", "neox", "llama", "gemma2", "opt")),
    *(("module", "bloom"), ("bridge", "gptj"), ("sdpa", "llama"), ("processed bridge", "gpt2")),
]


@pytest.mark.parametrize(("host", "name"), MODELS)
def test_effects_and_reports_are_those_of_whole_passes(host, name):
    model, (task, judge) = model_of(host, name), task_and_judge(name, 4, shared=SHARED)
    with widths_seen() as widths:
        found = circuits.effects(model, task, BOTH, method="gradient", by_position=True).to_frame()
    assert_close(torch.tensor(found["effect"]), judge.gradients(1).flatten(1).mean(dim=0), torch.float32)
    if host == "hooked" or not zoo.IS_TRANSFORMERS_4:  # Some of its models have no cache to share.
        assert widths[-1] == 3
    circuit = circuits.Circuit(UNITS)
    assert figures(circuit.evaluate(model, task)) == pytest.approx(judge.report(circuit.to_frame()), abs=1e-3)


@pytest.mark.parametrize("host", ["module", "lens"])
def test_edges_and_explanations_keep_their_positions(host):
    model, (task, judge) = model_of(host), task_and_judge("gpt2", 4, shared=SHARED)
    circuit = circuits.Circuit(UNITS)
    found, units = circuit.explain(model, task, processor=zoo.tokenizer()), units_in(circuit.to_frame())
    assert found.edges["effect"].abs().max() > 1e-4
    for edge in found.edges.itertuples():
        expected = judge.edge(units[edge.source], None if edge.target < 0 else units[edge.target])
        assert edge.effect == pytest.approx(float(expected.mean()), abs=2e-6)
    by_position = found.effect_map.groupby("position")["effect"].sum()
    assert by_position.to_numpy() == pytest.approx(judge.path().sum(dim=2).mean(dim=0).numpy(), abs=2e-3)


def test_a_hook_that_names_a_position_gets_whole_passes():
    model = zoo.load("module", "gpt2", torch.float32)

    def damp(output):
        return output * (1 - 0.5 * (torch.arange(output.shape[-2], device=output.device) == 1))[:, None]

    with model.transformer.h[0].mlp.register_forward_hook(lambda _, __, output: damp(output)):
        task, judge = task_and_judge("gpt2", 4, shared=SHARED, hooks=[Hook(("mlp_out", 0), damp)])
        found = circuits.effects(model, task, BOTH, method="gradient").to_frame()
        assert_close(torch.tensor(found["effect"]), judge.gradients(1).sum(dim=1).mean(dim=0), torch.float32)


def test_a_model_whose_cache_gives_other_logits_gets_whole_passes():
    model, (task, judge) = zoo.load("module", "gpt2", torch.float32), task_and_judge("gpt2", 4, shared=SHARED)

    class DeafToPositions(type(model)):
        def forward(self, input_ids, attention_mask=None, past_key_values=None, use_cache=None, position_ids=None):
            return super().forward(input_ids, attention_mask=attention_mask, past_key_values=past_key_values)

    model.__class__ = DeafToPositions
    found = circuits.effects(model, task, BOTH, method="gradient").to_frame()
    assert_close(torch.tensor(found["effect"]), judge.gradients(1).sum(dim=1).mean(dim=0), torch.float32)


def test_one_long_prompt_widens_no_other_batch(monkeypatch):
    from lch_lens.patching.patcher import Patcher

    model, shapes, gradients = zoo.load("module", "llama", torch.float32), [], Patcher.gradients
    model.config.max_position_embeddings = 128
    monkeypatch.setattr(
        Patcher,
        "gradients",
        lambda self, masks: shapes.append((len(self.batch), masks.shape[2])) or gradients(self, masks),
    )
    task = circuits.Task([zoo.tokens(1, 100)[0], *zoo.tokens(7)], toward=3, versus=4)
    found = circuits.Circuit([("heads", 0, 1)], baseline="zero").explain(model, task, processor=zoo.tokenizer())
    assert (set(shapes), found.effect_map["position"].nunique()) == ({(7, 5), (1, 100)}, 100)


def effects_when_the_cache_raises(error):
    """Return gradient effects on a model that raises an error whenever it is given a cache, and the judge's."""
    model = zoo.load("module", "gpt2", torch.float32)
    task, judge = task_and_judge("gpt2", 4, shared=SHARED)

    class WithoutCache(type(model)):
        def forward(self, input_ids, attention_mask=None, past_key_values=None, use_cache=None, position_ids=None):
            if past_key_values is not None:
                raise error
            return super().forward(input_ids, attention_mask=attention_mask)

    model.__class__ = WithoutCache
    effects = circuits.effects(model, task, BOTH, method="gradient").to_frame()["effect"]
    return torch.tensor(effects), judge.gradients(1).sum(dim=1).mean(dim=0)


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("The size of tensor a (3) must match the size of tensor b (7)"),
        torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"),
    ],
)
def test_a_model_that_fails_with_a_cache_gets_whole_passes(error):
    assert_close(*effects_when_the_cache_raises(error), torch.float32)


@pytest.mark.skipif(zoo.IS_TRANSFORMERS_4, reason="there, this model has no cache to share")
def test_an_error_that_is_not_the_caches_is_raised():
    error = OSError("the disk that the weights are offloaded to has gone")
    with pytest.raises(OSError, match="offloaded") as raised:
        effects_when_the_cache_raises(error)
    assert raised.value is error


@pytest.mark.parametrize(("name", "skips_logits"), [("gpt2", True), ("gemma2", False)])
def test_the_mean_logit_comes_from_the_mean_column_unless_logits_are_capped(name, skips_logits, monkeypatch):
    """The expected effects are those of the same metric as a user's function, which is given all the logits."""
    model, prompts = model_of("module", name), list(zoo.tokens(3, 5))
    calls = []
    few_logits = logits._logits_of_tokens
    monkeypatch.setattr(logits, "_logits_of_tokens", lambda *args: calls.append(1) or few_logits(*args))
    options = {"units": "heads", "baseline": "zero", "method": "gradient"}
    found = circuits.effects(model, circuits.Task(prompts, toward=7), **options).to_frame()
    assert (len(calls) > 1) == skips_logits  # The first is the trial.
    by_hand = circuits.Task(prompts, metric=lambda all_logits, _: all_logits[:, 7] - all_logits.mean(dim=-1))
    expected = circuits.effects(model, by_hand, **options).to_frame()
    assert found["effect"].to_numpy() == pytest.approx(expected["effect"].to_numpy(), abs=1e-5)
