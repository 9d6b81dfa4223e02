"""What a graph measures, against the hand-written pass: its choice of units, its paths and its tokens' swaps."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch

from lch_lens import circuits
from lch_lens.circuits.tracing import upstream
from lch_lens.circuits.tracing.removals import token_swaps, variants
from lch_lens.patching import shared_layers
from lch_lens.patching.prefix import CachedPrompt
from tests import zoo
from tests.circuits.helpers import QUIET, model_of
from tests.circuits.tracing.test_trace import TEXTS, metric
from tests.judge.edits import Hook
from tests.judge.forward import Pass
from tests.judge.patching import BOTH, Patching, units_in

pytestmark = QUIET
PROMPT, OTHER = torch.tensor([0, 5, 13, 17, 12, 15]), torch.tensor([0, 5, 14, 17, 16, 15])


@pytest.fixture(autouse=True)
def runners(monkeypatch):
    """Give each position a pass of its own, as in a long prompt, and collect the runners."""
    made = []
    start = variants.VariantRunner.__init__
    monkeypatch.setattr(variants, "_PASS_COST", 0.02)
    monkeypatch.setattr(variants.VariantRunner, "__init__", lambda self, *args: made.append(self) or start(self, *args))
    return made


def judge_of(name, baseline="mean", **options):
    return Patching(name, [PROMPT], [OTHER], metric, baseline, reference=TEXTS, **options)


def value_of(unit, seen):
    kind, layer, index, position = unit
    return seen[kind, layer][position].chunk(2 if kind == "heads" else zoo.D_MLP)[index]


def share_lost(judge, unit, seen):
    clean = value_of(unit, judge.clean[0])
    baselines = {key: value.expand_as(judge.clean[0][key]) for key, value in judge.baselines[0].items()}
    departure = clean - value_of(unit, baselines)
    return float((clean - value_of(unit, seen)) @ departure / (departure @ departure))


@torch.no_grad()
def path_by_hand(judge, source, target, via):
    """Return the metric's fall and the target's lost share, when only one of its inputs sees the source removed."""
    prompt, layer = judge.prompts[0], target[1]
    inputs = {}
    record = [Hook((letter, layer), lambda live, letter=letter: inputs.setdefault(letter, live)) for letter in "qkv"]
    Pass(judge.model, prompt, record)
    held = [Hook((letter, layer), lambda _, letter=letter: inputs[letter]) for letter in "qkv" if letter != via[0]]
    remove = judge.blended(0, judge.mask(1, [source]))
    _, moved = judge.run(prompt, lambda key, _: remove(key, judge.clean[0][key]), held)
    logits, _ = judge.run(prompt, judge.blended(0, judge.mask(1, [target]), moved))
    return float(judge.value(0, {}) - metric(logits)), share_lost(judge, target, moved)


@pytest.mark.parametrize(
    ("host", "name", "baseline", "kinds"),
    [
        ("module", "gpt2", "mean", BOTH),
        ("module", "neox", "counterfactual", BOTH),
        ("bridge", "gemma2", "mean", ["heads"]),
        ("hooked", "llama", "mean", ["heads"]),
    ],
)
@torch.no_grad()
def test_paths_and_swaps_are_those_of_the_plain_model(host, name, baseline, kinds, runners, monkeypatch):
    monkeypatch.setattr(upstream, "_SMALLEST_SHARE", 0.005)  # Random heads read little of any one unit.
    counterfactual = OTHER if baseline == "counterfactual" else None
    graph = circuits.trace(model_of(host, name), PROMPT, 3, None, 20, TEXTS, counterfactual=counterfactual, units=kinds)
    assert runners[0]._shortcuts == (not (zoo.IS_TRANSFORMERS_4 and name == "gpt2"), True)  # That one takes no cache.
    assert graph.nodes["measured"].abs().is_monotonic_decreasing
    judge, units = judge_of(name, baseline, kinds=kinds), units_in(graph.nodes)

    whole = judge.value(0, {})
    paths = graph.edges.dropna(subset="measured")
    assert len(paths)
    for edge in paths.groupby("via").head(1).itertuples():
        expected = path_by_hand(judge, units[edge.source], units[edge.target], edge.via)
        assert (edge.measured, edge.share) == pytest.approx(expected, rel=1e-3, abs=1e-5)
    assert set(graph.nodes.index[graph.nodes["chosen_for"] == "path"]) <= set(paths["source"])

    tokens = graph.nodes[graph.nodes["kind"] == "tokens"]
    assert sorted(tokens["position"]) == ([1, 2, 3, 4, 5] if counterfactual is None else [2, 4])
    for token in tokens.head(1).itertuples():
        swaps = graph.swaps["token_id"][graph.swaps["node"] == token.Index].tolist()
        assert swaps == [OTHER[token.position]] if counterfactual is not None else len(swaps) == token_swaps.N_SWAPS
        passes = [judge.run(PROMPT.where(torch.arange(6) != token.position, swap)) for swap in swaps]
        falls = pd.Series([float(whole - metric(logits)) for logits, _ in passes])
        assert (token.measured, token.stderr) == pytest.approx((falls.mean(), np.nan_to_num(falls.sem())), abs=1e-5)
        edges = graph.edges[graph.edges["source"] == token.Index]
        shares = [np.mean([share_lost(judge, units[row], seen) for _, seen in passes]) for row in edges["target"]]
        assert len(shares)
        assert edges["share"].tolist() == pytest.approx(shares, rel=1e-3)


@pytest.mark.usefixtures("no_groups")
def test_the_heads_that_help_most_by_brute_force_are_the_graph():
    judge = judge_of("llama", kinds=["heads"])
    heads = [("heads", layer, index, position) for layer in range(3) for index in range(2) for position in range(1, 6)]
    whole = judge.values({})
    falls = pd.Series({head: float(whole - judge.values(judge.mask(1, [head]))) for head in heads})
    graph = circuits.trace(model_of("module", "llama"), PROMPT, 3, size=9, reference=TEXTS, units="heads")
    assert set(falls.nlargest(7).index) <= set(units_in(graph.nodes))


@pytest.mark.usefixtures("no_groups")
@pytest.mark.parametrize("n_candidates", [6, 8, 1000])
def test_swaps_are_different_ones_of_the_likeliest_without_the_real_token_or_special_ones(n_candidates, monkeypatch):
    monkeypatch.setattr(token_swaps, "_N_CANDIDATES", n_candidates)
    state = torch.get_rng_state()
    graph = circuits.trace(model_of("module"), PROMPT[1:3], 3, size=2, reference=TEXTS)
    assert torch.equal(state, torch.get_rng_state())
    predicted = judge_of("gpt2").run(PROMPT[1:2])[0][0].detach().argsort(descending=True).tolist()
    for position, limit in enumerate([None, n_candidates]):  # Nothing is predicted for the first token.
        others = [token for token in predicted if token not in (0, PROMPT[1 + position])]
        (row,) = graph.nodes.index[(graph.nodes["kind"] == "tokens") & (graph.nodes["position"] == position)]
        swaps = set(graph.swaps["token_id"][graph.swaps["node"] == row])
        assert len(swaps) == 6
        assert swaps <= set(others[:limit])


@cache
def traced_without_faults():
    reference = circuits.Reference.of(model_of("module"), TEXTS)
    return reference, circuits.trace(model_of("module"), PROMPT, 3, size=5, reference=reference)


def shifted_rows(chosen, n_rows, value, select_rows=shared_layers._select_rows):
    return select_rows(torch.cat([chosen[:1], chosen[1:].roll(1)]), n_rows, value)


def misplaced(self, start, rest_from=CachedPrompt.rest_from):
    rest = rest_from(self, start)
    rest.kwargs["position_ids"] += 1
    return rest


@pytest.mark.parametrize(
    "fault", [(shared_layers, "_select_rows", shifted_rows), (CachedPrompt, "rest_from", misplaced), None]
)
@pytest.mark.usefixtures("no_groups")
def test_a_shortcut_that_fails_or_a_users_hook_changes_no_figure(fault, monkeypatch):
    model = model_of("module")
    reference, expected = traced_without_faults()
    shapes = set()
    with model.transformer.h[0].register_forward_pre_hook(lambda _, args: shapes.add(args[0].shape[:2])) as hook:
        if fault:
            hook.remove()
            monkeypatch.setattr(*fault)
        graph = circuits.trace(model, PROMPT, 3, size=5, reference=reference)
    pd.testing.assert_frame_equal(graph.nodes, expected.nodes, atol=1e-5)
    pd.testing.assert_frame_equal(graph.edges, expected.edges, atol=1e-5, rtol=1e-3)
    assert fault or {rows for rows, n_tokens in shapes if n_tokens == 6} == {1}
