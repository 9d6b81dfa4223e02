"""A graph or a circuit makes the edit whose figures it gives, at the same words, in a model of its own architecture."""

import copy

import pytest
import torch

import lch_lens as lch
from lch_lens import circuits
from tests import zoo
from tests.circuits.helpers import QUIET, logits_of, model_of
from tests.settings import FIXTURES

pytestmark = [QUIET, pytest.mark.filterwarnings("ignore:With 3 steps"), pytest.mark.usefixtures("few_steps")]
PROMPTS, OTHERS = zoo.tokens(4, 5), zoo.tokens(4, 5, seed=2)
TASK = circuits.Task(PROMPTS, OTHERS, 3, 4)
WORDS = circuits.Task(["the cat sat", "a dog sat"], ["the dog sat", "a cat ran"], " on", " a")


def metric(model, inputs):
    logits = logits_of(model(zoo.placed(inputs, torch.float32)))
    logits = logits[:, -1] if logits.ndim == 3 else logits
    return float((logits[:, 3] - logits[:, 4]).mean())


def change_under(context, model, inputs):
    with context:
        edited = metric(model, inputs)
    return edited - metric(model, inputs)


@pytest.mark.filterwarnings("ignore:The counterfactual is")
@pytest.mark.parametrize(
    ("name", "prompt", "counterfactual"),
    [
        ("gpt2", PROMPTS[:1], OTHERS[:1]),
        ("gpt2", PROMPTS[:1], OTHERS[:1, :3]),
        ("vit", zoo.noise(1, 3, 8, 8), zoo.noise(1, 3, 8, 8, seed=2)),
    ],
)
def test_a_graph_knocks_out_to_its_counterfactual(name, prompt, counterfactual, tmp_path):
    model = model_of("module", name)
    reference = None if name == "vit" else PROMPTS
    graph = circuits.trace(model, prompt, 3, 4, 6, reference, counterfactual=counterfactual)
    graph.save(tmp_path / "a")
    measured = -graph.checks["measured"][0]
    for each in (graph, circuits.Graph.load(tmp_path / "a")):
        assert change_under(each.knockout(model), model, prompt) == pytest.approx(measured, abs=1e-4)
    assert change_under(graph.knockout(model, baseline="mean"), model, prompt) != pytest.approx(measured, abs=1e-2)


def test_a_graph_of_version_2_has_its_counterfactual_and_an_older_one_asks_for_it():
    model = model_of("module")
    old, new = (circuits.Graph.load(FIXTURES / f"graph-{name}.safetensors") for name in ("1-counterfactual", "2"))
    with pytest.raises(lch.CentroidError, match="too old.*counterfactuals="):
        old.knockout(model)
    for graph, options in ((new, {}), (old, {"counterfactuals": zoo.placed(OTHERS[:1])})):
        change = change_under(graph.knockout(model, **options), model, PROMPTS[:1])
        assert change == pytest.approx(-graph.checks["measured"][0], abs=1e-4)


def test_a_graphs_description_of_its_reference_is_not_taken_as_a_text():
    graph = circuits.Graph.load(FIXTURES / "graph-1.safetensors")
    with pytest.raises(lch.DataError, match="only describes.*to_circuit"):
        graph.to_circuit().with_means(model_of(), graph.reference)


def test_a_report_measures_the_knockout_that_has_no_counterfactuals(tmp_path):
    model = model_of("module")
    found = circuits.find(model, TASK, 6, held_out=0)
    found.save(tmp_path / "a")
    for circuit in (found, *map(circuits.Circuit.load, (tmp_path / "a", FIXTURES / "circuit-4.safetensors"))):
        change = change_under(circuit.knockout(model), model, PROMPTS)
        kept = change_under(circuit.only(model), model, PROMPTS)
        for report in (circuit.report.under_means, circuit.evaluate(model, TASK).under_means):
            assert -report.knockout * report.gap == pytest.approx(change, abs=1e-4)
            assert (report.faithfulness - 1) * report.gap == pytest.approx(kept, abs=1e-4)
        assert f"their means, which changes the metric by {change:+.3g}" in circuit.summary()
    assert found.evaluate(model, TASK, baseline="zero").under_means is None


def test_a_circuit_refuses_another_architecture_and_takes_a_fine_tune(tmp_path):
    model = model_of("module")
    circuit = circuits.find(model, TASK, 2, layers=0, held_out=0)
    circuit.save(tmp_path / "a")
    deeper = copy.deepcopy(model)
    deeper.transformer.h.append(copy.deepcopy(deeper.transformer.h[0]))
    # The tiny Llama has just as many layers, heads and neurons.
    for other in (model_of("module", "llama"), deeper):
        for each in (circuit, circuits.Circuit.load(tmp_path / "a"), circuits.Circuit(circuit.to_frame())):
            with pytest.raises(lch.CentroidError, match="mean nothing here"):
                each.evaluate(other, TASK)
            with pytest.raises(lch.CentroidError, match="mean nothing here"):
                each.knockout(other, baseline="zero")
    tuned = copy.deepcopy(model)
    tuned.transformer.h[0].mlp.c_proj.weight.data *= 1.2
    report = circuit.evaluate(tuned, TASK)
    change = change_under(circuit.knockout(tuned, counterfactuals=zoo.placed(OTHERS)), tuned, PROMPTS)
    assert (-report.knockout * report.gap, report.under_means) == (pytest.approx(change, abs=1e-4), None)
    assert circuit.evaluate(model_of("lens"), TASK).error == pytest.approx(circuit.report.error, abs=1e-3)


@pytest.mark.parametrize("had_bos", [False, True])
def test_a_circuit_by_position_is_evaluated_at_the_same_words(had_bos):
    model = model_of()
    circuit = circuits.find(model, WORDS, 3, by_position=True, held_out=0, prepend_bos=had_bos)
    rows = circuit.to_frame()[["kind", "layer", "index", "position"]].itertuples(index=False)
    moved = circuits.Circuit([(*unit, position + (-1 if had_bos else 1)) for *unit, position in rows])
    found, expected = (each.evaluate(model, WORDS, prepend_bos=not had_bos) for each in (circuit, moved))
    assert (found.error, found.knockout) == pytest.approx((expected.error, expected.knockout))


def test_positions_that_a_task_lacks_are_refused():
    model = model_of()
    by_position = circuits.Circuit([("neurons", 0, 1)]).with_means(model, zoo.PROMPTS, "position_mean")
    with pytest.raises(lch.CentroidError, match="with a BOS token.*prepend_bos"):
        by_position.evaluate(model, WORDS, prepend_bos=False)
    with pytest.raises(lch.CentroidError, match="position 9, which none"):
        circuits.Circuit([("neurons", 0, 1, 2), ("neurons", 0, 1, 9)]).evaluate(model, WORDS)
    table = circuits.Circuit([("neurons", 0, 1, 0)]).to_frame()
    table["circuit_origin"] = '{"units": ["neurons"], "had_bos": true}'
    with pytest.raises(lch.CentroidError, match="at the BOS token"):
        circuits.Circuit(table).evaluate(model, WORDS, prepend_bos=False)


def test_a_size_that_no_circuit_has_is_refused():
    with pytest.raises(lch.CentroidError, match="only 6 units"):
        circuits.find(model_of("module"), TASK, 7, "heads")
