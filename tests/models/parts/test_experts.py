"""Mixtures of experts. The oracle removes a neuron by zeroing what it writes, in a copy of the plain float64 model."""

import copy

import pytest
import torch

import lch_lens as lch
from lch_lens import Span, circuits
from lch_lens.attribution.sampling import Ball
from tests import oracle, zoo
from tests.settings import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:The model doesn't do|With 160 steps|With 5 steps")
MODELS = [*((host, name) for host in ("module", "bridge") for name in zoo.MIXTURES), ("hooked", "mixtral")]
TOKENS, SOME = zoo.tokens(1), list(range(0, 3 * zoo.D_MLP, 23))


def without(name, neurons=(), expert=None, layer=1):
    model = copy.deepcopy(oracle.model(name))
    experts = model.get_submodule(oracle.paths(name, "mlp", layer)[0]).experts
    for e, j in [(expert, slice(None))] if expert is not None else (divmod(n, zoo.D_MLP) for n in neurons):
        if isinstance(experts, torch.nn.ModuleList):
            (experts[e].w2 if name == "mixtral" else experts[e].down_proj).weight.data[:, j] = 0
        else:
            (experts.down_proj.data[e] if name == "gpt_oss" else experts.down_proj.data[e].T)[j] = 0
    if expert is not None and name == "gpt_oss":
        experts.down_proj_bias.data[expert] = 0
    return model


def scores(name, sets, span=("mlp", 1), radius=0, scalar=torch.sum):
    rows = []
    for offset in Ball(radius, 3, 0).offsets(zoo.D_MODEL, torch.device("cpu")):
        shift = torch.zeros(1, 5, zoo.D_MODEL).index_copy(1, torch.tensor([4]), offset[None, None])
        whole, *rest = (
            oracle.gradient(without(name, each), TOKENS, *oracle.paths(name, *span), scalar, shift=shift)[0, -1]
            for each in ([], *sets)
        )
        rows.append(torch.stack([(each - whole).norm() / whole.norm() for each in rest]))
    return torch.stack(rows).mean(dim=0)


def model_of(host, name):
    return zoo.shared(host, name, torch.float32)


@pytest.mark.parametrize(("host", "name"), MODELS)
def test_scores_follow_the_router_too(host, name):
    model, tokens, singly = model_of(host, name), zoo.placed(TOKENS), [[n] for n in SOME]
    found = lch.neuron_attribution(model, tokens, 1, radius=2, n_samples=3)[1]
    assert_close(found[SOME], scores(name, singly, radius=2), torch.float32)
    plain = oracle.model(name)
    v = plain.model.norm.weight * (plain.lm_head.weight[3] - plain.lm_head.weight[4])
    found = lch.neuron_attribution(model, tokens, radius=0, toward=3, versus=4)[1]
    assert_close(found[SOME], scores(name, singly, scalar=lambda end: (end * v).sum()), torch.float32)
    assert int((found == 0).sum()) >= zoo.D_MLP  # One expert of the three isn't chosen.
    groups = lch.group_attribution(model, tokens, {"some": [(1, n) for n in SOME]}, radius=0)
    assert_close(torch.tensor(groups["score"]), scores(name, [SOME]), torch.float32)


@pytest.mark.parametrize(("host", "name"), MODELS)
def test_scores_inside_a_longer_span(host, name):
    # The span's last MLP has no bearing on other positions, so removing a neuron everywhere is removing it at one.
    found = lch.neuron_attribution(model_of(host, name), zoo.placed(TOKENS), 1, Span.blocks(1), radius=0, n_exact=192)
    assert_close(found[1][SOME], scores(name, [[n] for n in SOME], ("blocks", 1, 1)), torch.float32)


@pytest.mark.parametrize(("host", "name"), MODELS)
def test_neurons_and_experts_are_units(host, name):
    model, rows = model_of(host, name), [zoo.tokens(1, 5)[0], zoo.tokens(1, 3, seed=2)[0]]
    task = circuits.Task(rows, toward=3, versus=4)

    def metric(plain):
        return sum(float(plain(row[None]).logits[0, -1, [4, 3]].diff().detach()) for row in rows) / 2

    whole, options = metric(oracle.model(name)), {"baseline": "zero", "method": "exact", "layers": 1}
    found = circuits.effects(model, task, "experts", **options).to_frame()["effect"].tolist()
    assert found == pytest.approx([whole - metric(without(name, expert=e)) for e in range(3)], abs=1e-5)
    best = circuits.effects(model, task, **options).top(3)
    assert best["effect"].tolist() == pytest.approx(
        [whole - metric(without(name, [n])) for n in best["index"]], abs=1e-5
    )
    with circuits.Circuit([("experts", 1, 2)]).knockout(model, baseline="zero"):
        logits = model(zoo.placed(TOKENS))
    assert_close(getattr(logits, "logits", logits), without(name, expert=2)(TOKENS).logits, torch.float32)


@pytest.mark.parametrize("name", zoo.MIXTURES)
@pytest.mark.usefixtures("few_steps")
def test_with_every_expert_and_head_patched_the_logits_are_the_counterfactuals(name, tmp_path):
    prompts, others = zoo.tokens(3), zoo.tokens(3, seed=2)
    others[:, -1] = prompts[:, -1]
    model, task = model_of("module", name), circuits.Task(list(prompts), list(others), 3, 4)
    metrics = [oracle.model(name)(each).logits[:, -1, [4, 3]].diff().mean().item() for each in (prompts, others)]
    assert circuits.effects(model, task, ["heads", "experts"], n_steps=5).gap == pytest.approx(
        metrics[0] - metrics[1], abs=1e-5
    )
    for kind in ("experts", "neurons"):
        circuit = circuits.find(model, task, 4, ["heads", kind], held_out=0)
        lch.plots.write_circuit_page(tmp_path / "page.html", circuit, circuit.explain(model, task))
        assert set(circuit.to_frame()["kind"]) <= {"heads", kind}


def test_what_cannot_be_followed_is_refused_with_its_cause():
    model, tokens, task = zoo.load("module", "mixtral"), zoo.placed(TOKENS), circuits.Task(list(TOKENS), toward=3)
    with pytest.raises(lch.CentroidError, match="not both"):
        circuits.effects(model, task, ["experts", "neurons"])
    with pytest.raises(lch.SpanError, match="has no experts"):
        circuits.effects(zoo.shared("module"), task, "experts")
    experts = model.get_submodule(oracle.paths("mixtral", "mlp", 1)[0]).experts
    for module in experts if isinstance(experts, torch.nn.ModuleList) else [experts]:
        module.register_forward_hook(lambda _, __, out: 2 * out)
    for call in (lambda: lch.neuron_attribution(model, tokens), lambda: circuits.effects(model, task)):
        with pytest.raises(lch.SpanError, match="changes its routing or its experts"):
            call()
