"""A kind of unit that leaves out part of a model is refused when it is first used, and a sound model never is."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn

import lch_lens as lch
from lch_lens import circuits
from lch_lens.laws import unit_laws
from lch_lens.laws.law_trial import find_breaches
from lch_lens.patching.units.unit_choice import with_tokens
from lch_lens.patching.units.unit_set import UnitTable
from tests import zoo
from tests.architectures import tiny
from tests.laws import broken

pytestmark = pytest.mark.filterwarnings("ignore:The model doesn't do")
TASK = circuits.Task(zoo.tokens(), zoo.tokens(seed=2), 3, 4)
ONE_TEXT = {"reference": torch.tensor([[9, 10, 11]]), "check": False, "progress": False}


def effects(model, units, **options):
    return circuits.effects(model, TASK, units, method="gradient", progress=False, **options)


def trace(model):
    return circuits.trace(model, zoo.tokens(1), size=2, **ONE_TEXT)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_path_between_positions_refuses_the_heads_of_its_layer_alone(dtype):
    model = broken.with_branch(broken.llama(dtype), broken.previous_token)
    effects(model, "heads", layers=[0, 2])
    effects(model, "neurons")
    for layers in (None, [1]):
        with pytest.raises(lch.CentroidError, match=r"layer 1\b"):
            effects(model, "heads", layers=layers)
    with pytest.raises(lch.CentroidError, match=r"layer 1\b"):
        circuits.Circuit([("heads", 0, 0)]).only(model, baseline="zero")


@pytest.mark.parametrize("units", ["neurons", "mlps"])
def test_a_second_mlp_refuses_the_units_that_miss_it(units):
    model = broken.with_branch(broken.llama(), broken.second_mlp())
    with pytest.raises(lch.CentroidError, match=r"Layer 1 has another hidden layer, which ends in 'branch\.2'"):
        effects(model, units)
    effects(model, units, layers=0)
    effects(model, "heads")


def test_a_linear_adapter_has_no_neurons_to_miss():
    effects(broken.with_branch(broken.llama(), broken.second_mlp(nn.Identity)), "neurons")


def test_a_second_way_in_refuses_a_graph_once_it_is_switched_on(monkeypatch):
    model = broken.with_second_embedding(broken.llama())
    trace(model)
    model.strength = 0.1
    with pytest.raises(lch.CentroidError, match="token's node"):
        trace(model)
    # Either the search for other ways in or the law has refused. The law must do so without the search.
    monkeypatch.setattr("lch_lens.circuits.tracing.prompt_tracing.has_other_ways_in", lambda anatomy: False)
    with pytest.raises(lch.CentroidError, match="those of the prompt with that token"):
        trace(model)
    effects(model, ["heads", "neurons"])


def test_a_model_that_mixes_examples_is_run_only_one_at_a_time():
    model = broken.with_branch(broken.llama(), lambda stream: stream.mean(dim=0))
    with pytest.raises(lch.CentroidError, match="batch_size=1"):
        effects(model, "residual", layers=0)
    effects(model, "residual", layers=0, batch_size=1)


def test_the_law_of_heads_finds_a_hybrids_layer_that_attention_heads_alone_would_skip(monkeypatch):
    model = tiny.shared("qwen3_5")
    assert find_breaches(model, unit_laws.heads_carry_all_mixing, None) == {}
    monkeypatch.setattr(unit_laws, "findable_units", lambda anatomy, kind: [anatomy.units(kind, 1)])
    assert list(find_breaches(model, unit_laws.heads_carry_all_mixing, None)) == [0]


def test_the_law_of_tokens_finds_the_embeddings_that_one_lookup_would_miss(monkeypatch):
    def first_lookup(anatomy, example, others):
        return UnitTable(anatomy, with_tokens(anatomy, example, others).groups[:1], ["tokens"], None, by_position=True)

    model = tiny.shared("gemma4")
    assert find_breaches(model, unit_laws.token_nodes_are_the_tokens, None) == {}
    monkeypatch.setattr(unit_laws, "with_tokens", first_lookup)
    assert find_breaches(model, unit_laws.token_nodes_are_the_tokens, None)


def test_a_change_of_structure_or_of_a_zeroed_branch_is_noticed():
    model = broken.llama()
    effects(model, "neurons")
    branch = broken.second_mlp()
    nn.init.zeros_(branch[2].weight)
    effects(broken.with_branch(model, branch), "neurons")
    nn.init.ones_(branch[2].weight[:3])
    with pytest.raises(lch.CentroidError, match="another hidden layer"):
        effects(model, "neurons")


def count_passes(model):
    """Return a list that grows with each pass. It is filled by the model's own code, which no muting can skip."""
    passes = []
    broken.with_branch(model, lambda stream: passes.append(stream.shape) or 0 * torch.rand(()), layer=0)
    return passes


def test_only_the_first_use_costs_passes_and_it_leaves_no_trace():
    """The model draws from the global generator in each pass, and so shows any pass that isn't undone."""
    model = broken.llama()
    passes = count_passes(model)
    hooked = []
    model.model.layers[0].mlp.register_forward_hook(lambda *_: hooked.append(1))
    attributes = [set(vars(module)) for module in model.modules()]

    def use():
        passes.clear()
        hooked.clear()
        torch.manual_seed(0)
        effects(model, "neurons")
        return len(passes), len(hooked), float(torch.rand(()))

    with torch.random.fork_rng():
        first, second, third = use(), use(), use()
    assert second == third
    assert second[0] == second[1] < first[0] <= second[0] + 6
    assert first[1:] == second[1:]
    assert attributes == [set(vars(module)) for module in model.modules()]
    modules = weakref.WeakSet(model.modules())
    del model
    gc.collect()
    assert not modules


def test_hooks_and_open_edits_are_no_part_of_the_verdict():
    model = broken.llama()
    knockout = circuits.Circuit([("neurons", 0, 0)]).knockout(model, baseline="zero")
    with model.model.norm.register_forward_hook(lambda _, __, normed: normed.cumsum(dim=1)), knockout:
        effects(model, "heads")


def test_a_router_that_rounding_decides_is_not_refused_in_half_precision():
    trace(broken.tied_mixture(torch.bfloat16))


def test_a_model_that_takes_only_one_length_is_judged_at_that_length():
    def for_eight_tokens(stream):
        return broken.previous_token(stream) * stream.new_ones(8, 1)

    model = broken.with_branch(broken.llama(), for_eight_tokens)
    task = circuits.Task(zoo.tokens(length=8), zoo.tokens(length=8, seed=2), 3, 4)
    with pytest.raises(lch.CentroidError, match=r"layer 1\b"):
        circuits.effects(model, task, "heads", method="gradient")


@pytest.mark.filterwarnings("error:Some of these rows")
def test_a_short_context_is_enough_and_no_made_up_token_is_taken_for_padding():
    config = copy.deepcopy(zoo.plain("gpt2").config)
    config.n_positions = 5
    config.eos_token_id = 2
    model = zoo.randomised(type(zoo.plain("gpt2"))(config))
    circuits.trace(model, torch.tensor([[5, 6, 7]]), size=2, **ONE_TEXT)
