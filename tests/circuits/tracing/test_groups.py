"""A graph's groups: their figures against removals by hand, their words, and what users do with them."""

import json
import math
from dataclasses import replace
from functools import cache
from unittest import mock

import pandas as pd
import pytest
import torch

import lch_lens as lch
from lch_lens import circuits
from lch_lens.circuits.tracing.grouping import group_links
from lch_lens.circuits.tracing.grouping.group_tables import with_groups
from lch_lens.circuits.tracing.grouping.node_roles import NodeRoles
from lch_lens.plots.explorer import graph_links
from lch_lens.plots.explorer.figure_wording import Wording
from lch_lens.plots.explorer.graph_items import graph_groups, graph_nodes
from tests import zoo
from tests.circuits.helpers import QUIET, logits_of, model_of
from tests.judge.edits import Hook
from tests.judge.patching import Patching, last, units_in
from tests.settings import FIXTURES

pytestmark = QUIET
PROMPT, OTHER, TEXTS = zoo.tokens(1, 4)[0], zoo.tokens(1, 4, seed=2)[0], list(zoo.tokens(6, seed=3))


def metric(logits, _=None):
    return (last(logits)[3] - last(logits).mean()).item()


@cache
def traced(name="gpt2", baseline="mean"):
    """Return a graph, and the judge of its prompt."""
    counterfactual = None if baseline == "mean" else OTHER
    # Random heads read little of any one group, so their edges would all be dropped as weak.
    with mock.patch.multiple(group_links, _WEAKEST_LINK=0, _WEAKEST_SHARE_OF_SOURCE=0):
        graph = circuits.trace(model_of("module", name), PROMPT, 3, None, 24, TEXTS, counterfactual=counterfactual)
    return graph, Patching(name, [PROMPT], [OTHER], metric, baseline, reference=TEXTS)


def members(graph, name):
    return graph.nodes[graph.nodes["group"] == name]


def fall_by_hand(judge, units, prompt=PROMPT):
    return metric(judge.run(PROMPT)[0]) - metric(judge.run(prompt, judge.blended(0, judge.mask(1, units)))[0])


def edge_by_hand(judge, sources, targets, via):
    """Remove the sources with all other units held. Return the fall through the targets, and each one's share."""
    clean, inputs, remove = judge.clean[0], {}, judge.blended(0, judge.mask(1, sources))
    others = [(letter, layer) for letter in "qkv" for layer in range(zoo.N_LAYERS) if via and letter != via[0]]
    whole = metric(
        judge.run(PROMPT, others=[Hook(key, lambda x, key=key: inputs.setdefault(key, x)) for key in others])[0]
    )
    held_inputs = [Hook(key, lambda _, key=key: inputs[key]) for key in others]
    logits, moved = judge.run(PROMPT, lambda key, _: remove(key, clean[key]), held_inputs)
    shifts, shares = dict.fromkeys(clean, 0), []
    for target in targets:
        key = target[:2]
        here = judge.mask(0, [target])[key]
        here = here.repeat_interleave(clean[key].shape[1] // here.shape[1], dim=1)
        change, departure = here * (moved[key] - clean[key]), here * (clean[key] - judge.baselines[0][key])
        shifts[key] = shifts[key] + change
        shares.append(-float((change * departure).sum() / departure.square().sum()))
    if targets:
        logits = judge.run(PROMPT, lambda key, live: live + shifts[key])[0]
    return whole - metric(logits), shares


@pytest.mark.parametrize(("name", "baseline"), [("gpt2", "mean"), ("llama", "counterfactual")])
def test_groups_and_their_edges_are_those_of_removals_by_hand(name, baseline):
    graph, judge = traced(name, baseline)
    assert (graph.nodes["group"].isna() == (graph.nodes["kind"] == "tokens")).all()
    assert 1 < len(graph.groups) <= 12
    expected = [fall_by_hand(judge, units_in(members(graph, group))) for group in graph.groups.index]
    assert graph.groups["measured"].tolist() == pytest.approx(expected, abs=1e-5)
    sums = graph.nodes.groupby("group")["measured"].sum()
    assert (graph.groups["measured"] - sums).abs().max() > 1e-3

    edges = graph.group_edges
    assert edges["via"].notna().any()
    assert edges["token"].notna().any()
    for edge in edges.itertuples():
        targets = members(graph, edge.target)
        weights = targets["measured"].abs() / targets["measured"].abs().sum()
        if pd.notna(edge.token):
            shares = graph.edges[graph.edges["source"] == edge.token].set_index("target")["share"]
            assert edge.share == pytest.approx((shares * weights).sum())
            continue
        if pd.isna(edge.measured):  # It is by any route, and has a test of its own.
            continue
        via = edge.via if pd.notna(edge.via) else None
        targets = targets[(targets["kind"] == "heads") == bool(via)]
        fall, shares = edge_by_hand(judge, units_in(members(graph, edge.source)), units_in(targets), via)
        assert edge.measured == pytest.approx(fall, abs=1e-5)
        if shares:
            assert edge.share == pytest.approx(weights[targets.index] @ shares, abs=1e-4)


@pytest.mark.parametrize(("name", "baseline"), [("gpt2", "mean"), ("llama", "counterfactual")])
def test_a_saved_graph_is_regrouped_with_tokens_and_units_together(name, baseline, tmp_path):
    graph, judge = traced(name, baseline)
    graph.save(tmp_path / "a")
    loaded = circuits.Graph.load(tmp_path / "a")
    pd.testing.assert_frame_equal(loaded.groups, graph.groups)
    assert loaded.summary() == graph.summary()

    tokens = graph.nodes[graph.nodes["kind"] == "tokens"][:2]
    largest = graph.groups["size"].idxmax()
    unit, *others = members(graph, largest).index
    new = loaded.regroup(model_of("module", name), {"mine": [unit, *tokens.index]})
    swaps = zip(*(graph.swaps["token_id"][graph.swaps["node"] == row] for row in tokens.index), strict=True)
    prompts = [PROMPT.index_put((torch.tensor(tokens["position"].tolist()),), torch.tensor(ids)) for ids in swaps]
    falls = pd.Series([fall_by_hand(judge, units_in(graph.nodes.loc[[unit]]), prompt) for prompt in prompts])
    stderr = falls.sem() if baseline == "mean" else 0
    assert new.groups.loc["mine", ["measured", "stderr"]].tolist() == pytest.approx([falls.mean(), stderr], abs=1e-5)
    assert members(new, largest).index.tolist() == others
    assert new.groups["measured"][largest] == pytest.approx(
        fall_by_hand(judge, units_in(new.nodes.loc[others])), abs=1e-5
    )
    assert "mine" not in loaded.groups.index


def test_a_file_of_version_3_is_regrouped_on_its_own_model_only():
    graph, model = circuits.Graph.load(FIXTURES / "graph-3.safetensors"), model_of("module")
    again = graph.regroup(model, {"the same": "two words"})
    assert again.groups["measured"].tolist() == pytest.approx(graph.groups["measured"].tolist(), abs=1e-4)
    with pytest.raises(lch.CentroidError, match="weights"):
        graph.regroup(zoo.randomised(zoo.load("module", dtype=torch.float32), seed=1), {"a": 0})
    with graph.knockout(model), pytest.raises(lch.CentroidError, match="same hooks, edits"):
        graph.regroup(model, {"a": 0})
    with pytest.raises(lch.CentroidError, match="too old.*Trace the prompt again"):
        circuits.Graph.load(FIXTURES / "graph-2.safetensors").regroup(model, {"a": 0})


def test_a_group_is_renamed_knocked_out_and_exported(tmp_path):
    graph, _ = traced()
    old_name = graph.groups["size"].idxmax()
    graph, model = graph.rename({old_name: "mine"}), model_of("module")
    assert set(graph.group_edges[["source", "target"]].stack().dropna()) == set(graph.groups.index)
    rows = members(graph, "mine").index
    for nodes, fall in [("mine", graph.groups["measured"]["mine"]), (rows[:1], graph.nodes["measured"][rows[0]])]:
        with graph.knockout(model, nodes=nodes):
            assert graph.metric - metric(logits_of(model(zoo.placed(PROMPT[None])))[0]) == pytest.approx(fall, abs=1e-4)
    units = graph.nodes[graph.nodes["kind"] != "tokens"]
    assert graph.to_circuit(by_position=True).to_frame()["effect"].tolist() == units["measured"].tolist()

    graph.to_neuronpedia(tmp_path / "a.json")
    content = json.loads((tmp_path / "a.json").read_text())
    supernodes = {name: ids for name, *ids in content["qParams"]["supernodes"]}
    assert supernodes.keys() == set(graph.groups.index)
    assert supernodes["mine"] == [content["nodes"][row]["node_id"] for row in rows]


def test_a_heads_promoted_tokens_are_those_of_its_direct_path():
    graph, judge = traced("llama", "counterfactual")
    of_heads = graph.promoted[graph.promoted["unit"].map(graph.nodes["kind"]) == "heads"]
    row = of_heads["unit"].iloc[0]
    remove = judge.blended(0, judge.mask(1, units_in(graph.nodes.loc[[row]])))
    whole, without = (
        last(judge.run(PROMPT)[0]),
        last(judge.run(PROMPT, lambda key, _: remove(key, judge.clean[0][key]))[0]),
    )
    tokens = [int(token) for token in of_heads["token"][of_heads["unit"] == row]]
    logits = torch.tensor(of_heads["logit"][of_heads["unit"] == row].tolist(), dtype=torch.float64)
    # The last norm rescales both passes, so the head's logits are a mixture of theirs, up to a constant.
    passes = torch.stack([whole[tokens], without[tokens], torch.ones_like(logits)], dim=1).detach()
    mixture = torch.linalg.lstsq(passes, logits[:, None]).solution[:, 0]
    torch.testing.assert_close(passes @ mixture, logits, rtol=1e-3, atol=1e-5)
    assert mixture[0] > 0 > mixture[1]


class Planted:
    """Gives the planted graph's groups and edges the sums of their members' figures."""

    def effects(self, groups):
        return pd.DataFrame(
            {"measured": [PLANTED["measured"][rows].sum() for rows in groups.values()], "stderr": math.nan}
        )

    def links(self, _groups, links):
        return links.assign(measured=links["effect"], share=links["target"].notna().map({True: 0.5}))

    def moved_shares(self, _groups, _sources):
        return pd.DataFrame({"source": [], "target": [], "share": []})


WORDS = ["<s>", " big", " owl", " and", " big"]
PLANTED = pd.DataFrame(
    [
        ("tokens", -1, 2, 9.0),
        ("tokens", -1, 1, 5.0),
        ("tokens", -1, 3, 4.0),  # Within its error.
        ("heads", 1, 4, 2.0),
        ("heads", 1, 4, 1.0),
        ("heads", 1, 4, -1.0),
        ("neurons", 0, 2, 0.5),
        ("heads", 0, 2, -0.01),  # Backups hide it.
    ],
    columns=["kind", "layer", "position", "measured"],
)


def planted_induction(**changes):
    """Return a graph of an induction circuit, written out by hand."""
    graph = circuits.Graph.load(FIXTURES / "graph-3.safetensors")
    nodes = PLANTED.assign(index=PLANTED.index, effect=PLANTED["measured"], activation=1, baseline=0)
    nodes = nodes.assign(token=[WORDS[position] for position in nodes["position"]], stderr=pd.Series([1, 1, 3]))
    edges = [(3, -1, None, 2), (4, -1, None, 1), (5, -1, None, -1), (6, 3, "value", 0.5)]
    edges = [(*guessed, None, None) for guessed in edges] + [(7, 3, "key", 0.8, 0.8, 0.5)]
    edges += [(0, 3, None, 2, None, 1), (1, 7, None, 0, None, 0.9)]
    to_owl = [0.6, 0, 0.4, 0, 0]
    fields = {
        "nodes": nodes,
        "edges": pd.DataFrame(edges, columns=["source", "target", "via", "effect", "measured", "share"]),
        "promoted": graph.promoted[:0],
        "predictions": pd.DataFrame({"token": [" owl"], "probability": 0.5}),
        "_attention": pd.DataFrame({"unit": [3, 4, 5, 7], "weights": [to_owl, to_owl, to_owl, [0, 1, 0, 0, 0]]}),
        "_neurons": pd.DataFrame({"unit": [6], "lowest": False, "examples": [[{"token": " bird"}] * 4]}),
        "_example": replace(graph._example, tokens=WORDS, toward="' owl'"),
    }
    return replace(graph, **fields | changes)


def test_the_words_for_an_induction_circuit():
    graph = with_groups(planted_induction(), Planted())
    attends = "to the token after an earlier ' big' (' owl')"
    assert graph.groups["label"].to_dict() == {
        "induction heads at the last token": f"heads that attend {attends} and promote it",
        "opposing induction head 1.5 at the last token": f"head 1.5 that attends {attends} and suppresses it",
        "early neuron 0.6 at ' owl'": "early neuron 0.6 at ' owl' that fires on ' bird' (in a small reference)",
        "previous-token head 0.7 at ' owl'": (
            "head 0.7 that attends from ' owl' to the token before it (' big') and steers later heads' attention"
        ),
    }
    assert graph.finding == (
        "The answer ' owl' rests most on ' owl' and the 1st ' big'; a main route runs from the 1st ' big' through the "
        "previous-token head 0.7 at ' owl', then the keys of the induction heads at the last token, to the output, "
        "and another from ' owl' joins it at the induction heads at the last token."
    )


def test_a_route_starts_at_a_word_that_is_named_and_the_last_token_is_named_apart():
    graph = planted_induction()
    nodes = graph.nodes.copy()
    nodes.loc[1, ["measured", "stderr"]] = 2, 0.1  # The first ' big' still matters, but too little to be named.
    nodes.loc[2, ["position", "token", "stderr"]] = 4, " big", 0.1
    assert with_groups(replace(graph, nodes=nodes), Planted()).finding == (
        "Besides the last token (' big'), the answer ' owl' rests most on ' owl'; a main route runs from ' owl' "
        "through the induction heads at the last token to the output."
    )


def test_a_second_route_is_named_if_it_steers_the_first():
    graph = with_groups(planted_induction(), Planted())
    edges = graph.group_edges.copy()
    neuron, heads = "early neuron 0.6 at ' owl'", graph.groups.index[0]
    edges.loc[edges["source"] == neuron, "via"] = "query"
    edges.loc[edges["token"].eq(0).fillna(False), "target"] = neuron
    assert f"another from ' owl' through the {neuron}" in replace(graph, group_edges=edges).finding
    nodes = graph.nodes.copy()
    nodes.loc[2, "stderr"] = 0.1
    edges.loc[edges["token"].eq(0).fillna(False), "token"] = 2
    finding = replace(graph, nodes=nodes, group_edges=edges).finding
    assert f"and another from ' and' through the {neuron}, then the queries of the {heads}" in finding


def test_induction_needs_more_evidence_than_one_repeated_token():
    graph = planted_induction()
    other_answer = replace(graph._example, toward="' tree'")
    no_key = graph.edges[graph.edges["via"] != "key"]

    longer_attention = pd.DataFrame({"unit": [3], "weights": [[0.6, 0, 0.4, 0, 0, 0]]})
    without_evidence = {"_example": other_answer, "edges": no_key, "predictions": graph.predictions[:0]}

    def is_induction(**changes):
        changed = planted_induction(**without_evidence | changes)
        return NodeRoles(changed).pattern([3]) == "induction"

    assert not is_induction()
    assert is_induction(edges=graph.edges)
    assert is_induction(_example=graph._example)
    assert is_induction(predictions=graph.predictions)
    assert is_induction(_example=replace(other_answer, tokens=[*WORDS, " owl"]), _attention=longer_attention)
    assert is_induction(_example=replace(other_answer, tokens=[" and", *WORDS[1:]]))


def test_a_route_starts_at_the_heads_own_word_if_that_moves_them_far_more():
    graph = planted_induction()
    edges = pd.DataFrame(
        [
            (0, 7, None, 0, None, 0.9),
            (1, 7, None, 0, None, 0.3),
            (7, 3, "key", 0.8, 0.8, 0.5),
            (3, -1, None, 2, 2, None),
        ],
        columns=graph.edges.columns,
    )
    assert "runs from ' owl' through the previous" in with_groups(replace(graph, edges=edges), Planted()).finding


@pytest.mark.parametrize(("share", "is_drawn"), [(0.6, True), (0.3, False)])
def test_a_page_opens_with_the_edges_of_a_strong_last_token_and_of_words_that_move_a_route(share, is_drawn):
    graph = planted_induction()
    nodes = graph.nodes.copy()
    nodes.loc[2, ["position", "token", "measured", "stderr"]] = 4, " big", 6, 0.1
    graph = with_groups(replace(graph, nodes=nodes.assign(disagrees=False)), Planted())
    heads, _, neuron = graph.groups.index[:3]
    added = pd.DataFrame({"token": [2, 1], "target": [neuron, heads], "share": [0.2, share]})
    edges = pd.concat([graph.group_edges, added], ignore_index=True)
    graph = replace(graph, group_edges=edges, groups=graph.groups.assign(measured=[0.5, -1, 0.5, 2]))
    wording = Wording.of(graph._example, nodes["measured"], 0)
    items = graph_nodes(replace(graph, _neurons=graph._neurons[:0]), wording)
    items += graph_groups(graph, items, wording)
    links = graph_links.group_links(graph, items, wording)
    drawn = {(link.source, items[link.target].name) for link in links if not link.only_if_chosen}
    assert (2, neuron) in drawn
    assert ((1, heads) in drawn) == is_drawn


def test_the_group_that_helps_most_is_always_named():
    graph = with_groups(planted_induction(), Planted())
    groups = graph.groups.copy()
    groups.loc["early neuron 0.6 at ' owl'", "measured"] = 20
    assert replace(graph, groups=groups).finding.endswith("helps most is the early neuron 0.6 at ' owl'.")


def test_a_group_with_no_direct_edge_leads_to_one_that_its_removal_moves():
    graph, judge = traced()
    with mock.patch.multiple(group_links, _WEAKEST_LINK=2, _LEAST_INDIRECT_SHARE=1e-3):
        graph = graph.regroup(model_of("module"), {})
    edges = graph.group_edges.dropna(subset="source")
    assert len(edges)
    assert edges["measured"].isna().all()
    for edge in edges.itertuples():
        moved = judge.run(PROMPT, judge.blended(0, judge.mask(1, units_in(members(graph, edge.source)))))[1]
        targets, shares = members(graph, edge.target), []
        for target in units_in(targets):
            key = target[:2]
            clean, here = judge.clean[0][key], judge.mask(0, [target])[key]
            departure = here.repeat_interleave(clean.shape[1] // here.shape[1], 1) * (clean - judge.baselines[0][key])
            shares.append(float(((clean - moved[key]) * departure).sum() / departure.square().sum()))
        weights = targets["measured"].abs()
        assert edge.share == pytest.approx(weights @ shares / weights.sum(), abs=1e-4)


def test_a_mask_chooses_nodes_and_a_short_input_is_not_edited_silently():
    graph, model = traced()[0], model_of("module")
    is_head = graph.nodes["kind"] == "heads"
    expected = fall_by_hand(traced()[1], units_in(graph.nodes[is_head]))
    for mask in (is_head, is_head[::-1], is_head.to_numpy(), torch.tensor(is_head.tolist())):
        with graph.knockout(model, nodes=mask):
            fall = graph.metric - metric(logits_of(model(zoo.placed(PROMPT[None])))[0])
        assert fall == pytest.approx(expected, abs=1e-4)
    n_last = (graph._unit_nodes["position"] == 3).sum()
    with pytest.warns(UserWarning, match=f"{n_last} of the 24 units weren't edited"), graph.knockout(model):
        model(zoo.placed(PROMPT[None, :3]))


def test_a_route_passes_no_opposing_group():
    graph = with_groups(planted_induction(), Planted())
    edges = graph.group_edges.copy()
    helping_heads, opposing_head = graph.groups.index[:2]
    edges.loc[edges["source"] == helping_heads, ["target", "share"]] = opposing_head, 0.5
    finding = replace(graph, group_edges=edges).finding
    assert helping_heads in finding
    assert "opposing" not in finding


def test_an_edge_that_is_measured_to_be_near_zero_is_dropped():
    class Refuting(Planted):
        def links(self, groups, links):
            measured = super().links(groups, links)
            measured.loc[measured["via"] == "value", ["measured", "share"]] = 0.001
            return measured

    assert "value" in set(with_groups(planted_induction(), Planted()).group_edges["via"])
    assert set(with_groups(planted_induction(), Refuting()).group_edges["via"].dropna()) == {"key"}


def test_the_words_claim_no_more_than_is_known():
    predictions = pd.DataFrame({"token": [" the"], "probability": 0.5})
    graph = planted_induction(predictions=predictions, probability=3e-5, _reference_tokens=10**6)
    measured = with_groups(graph, Planted())
    assert measured.finding.startswith("The support for ' owl', which isn't the model's first choice,")
    assert "a probability of 0.003%" in measured.summary()
    assert measured.groups["label"]["early neuron 0.6 at ' owl'"].endswith("fires on ' bird'")
    for guess in (with_groups(graph), circuits.Graph.load(FIXTURES / "graph-1.safetensors")):
        assert guess.finding.startswith("A guess")
        assert pd.concat([guess.groups["measured"], guess.group_edges["measured"]]).isna().all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda graph, token: graph.knockout(None, nodes=[token]), "Change it in the input"),
        (lambda graph, _: graph.knockout(None, nodes="nobody"), "no group 'nobody'.*two words"),
        (lambda graph, _: graph.knockout(None, nodes=[]), "No nodes"),
        (lambda graph, _: graph.knockout(None, nodes=[True, False]), "mask has 2 entries"),
        (lambda graph, _: graph.knockout(None, nodes=graph.nodes["layer"] > 9), "No nodes"),
        (lambda graph, _: graph.regroup(None, {"a": [99]}), "no row"),
        (lambda graph, _: graph.regroup(None, {"a": [0, 1], "b": 1}), "in both"),
        (lambda graph, _: graph.regroup(None, [0, 1]), "dictionary"),
        (lambda graph, _: graph.rename({"two words": " "}), "isn't empty"),
        (lambda graph, _: graph.rename(dict.fromkeys(graph.groups.index, "a")), "one name"),
    ],
)
def test_mistakes(call, message):
    graph = circuits.Graph.load(FIXTURES / "graph-3.safetensors")
    with pytest.raises(lch.CentroidError, match=message):
        call(graph, members(graph, "two words").index[0])
