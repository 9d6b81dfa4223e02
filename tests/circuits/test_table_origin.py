"""A circuit's table says how its rows are run, in a column that survives what users do to tables."""

import io

import pandas as pd
import pytest

import lch_lens as lch
from lch_lens import circuits
from tests import zoo
from tests.circuits.helpers import QUIET, figures, model_of
from tests.sae.dictionaries import named, random_sae

pytestmark = [QUIET, pytest.mark.usefixtures("few_steps")]
TASK = circuits.Task(["the cat sat", "a dog sat"], ["the dog sat", "a cat ran"], " on", " a")
UNIT = ["kind", "layer", "index"]


def through_csv(table):
    return pd.read_csv(io.StringIO(table.to_csv()))


EDITS = {
    "nothing": lambda table: table,
    "concat": lambda table: pd.concat([table[:1], table[1:]]),
    "concat with plain rows": lambda table: pd.concat([table[:1], pd.DataFrame(table[1:].to_dict("list"))[UNIT]]),
    "merge with notes": lambda table: table.merge(pd.DataFrame({"layer": [1, 2], "note": ["a", "b"]}), how="left"),
    "merge with itself": lambda table: table.merge(table, on=UNIT, suffixes=("_old", "_new")),
    "csv": through_csv,
}


def scope_of(circuit):
    return circuit.units, circuit.baseline, circuit.layers


@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_table_is_run_as_its_circuit_was(edit):
    model = model_of()
    circuit = circuits.find(model, TASK, 3, ["heads", "neurons"], "zero", layers=[1, 2], held_out=0, prepend_bos=False)
    again = circuits.Circuit(EDITS[edit](circuit.to_frame()))
    assert scope_of(again) == (["heads", "neurons"], "zero", [1, 2])
    assert figures(again.evaluate(model, TASK)) == pytest.approx(figures(circuit.report), abs=1e-4)
    with pytest.raises(lch.CentroidError, match="its architecture is"):
        again.knockout(model_of("module", "llama"))


@pytest.mark.parametrize("edit", ["concat", "csv"])
def test_edited_rows_of_latents_refuse_another_sae(edit):
    model = model_of("module")
    sae, other = (named(random_sae("topk", "hook_mlp_out", 1, seed=seed), model) for seed in (0, 5))
    task = circuits.Task(zoo.tokens(2, 4), zoo.tokens(2, 4, seed=2), 3, 4)
    measured = circuits.effects(model, task, sae, method="gradient").top(3)
    by_hand = circuits.Circuit([("latents", 1, 0), ("latents", 1, 1)], sae).to_frame()
    for table in (measured, by_hand, pd.concat([measured, by_hand])):
        circuits.Circuit(EDITS[edit](table), sae)
        with pytest.raises(lch.CentroidError, match="aren't the SAEs"):
            circuits.Circuit(EDITS[edit](table), other)


def test_rows_of_effects_bring_no_scope():
    effects = circuits.effects(model_of(), TASK, "neurons", "zero", "gradient", layers=[1])
    assert scope_of(circuits.Circuit(effects.top(2))) == (["neurons"], None, None)


def test_a_comparisons_rows_are_run_as_its_circuits_are():
    circuit = circuits.Circuit([("heads", 1, 0), ("heads", 1, 1)], ["heads", "neurons"], "zero", layers=[1])
    assert scope_of(circuits.Circuit(circuits.compare(circuit, circuit.top(1)).shared)) == scope_of(circuit)


def test_rows_of_several_circuits_must_agree_or_be_overruled():
    heads = circuits.Circuit([("heads", 1, 0)], baseline="zero").to_frame()
    neurons = circuits.Circuit([("neurons", 1, 0)]).to_frame()
    assert scope_of(circuits.Circuit(pd.concat([heads, neurons]))) == (["heads", "neurons"], "zero", None)

    table = pd.concat([heads, circuits.Circuit([("heads", 1, 1)], baseline="mean", layers=[1]).to_frame()])
    with pytest.raises(lch.CentroidError, match="different baselines: 'zero' and 'mean'"):
        circuits.Circuit(table)
    with pytest.raises(lch.CentroidError, match="different layers"):
        circuits.Circuit(table, baseline="mean")
    assert scope_of(circuits.Circuit(table, baseline="mean", layers=[0, 1])) == (["heads"], "mean", [0, 1])


def test_rows_of_other_tokenisations_or_models_are_refused():
    def rows_of(model, task=TASK, **options):
        return circuits.find(model, task, 1, "heads", held_out=0, **options).to_frame()

    usual = rows_of(model_of())
    with pytest.raises(lch.CentroidError, match="BOS token"):
        circuits.Circuit(pd.concat([usual, rows_of(model_of(), prepend_bos=False)]))
    of_llama = rows_of(model_of("module", "llama"), circuits.Task(zoo.tokens(2, 4), zoo.tokens(2, 4, seed=2), 3, 4))
    with pytest.raises(lch.CentroidError, match="different models"):
        circuits.Circuit(pd.concat([usual, of_llama]))


def test_a_lost_or_damaged_column_is_refused():
    table = circuits.Circuit([("heads", 1, 0)], baseline="zero").to_frame()
    forgotten = table.assign(circuit_origin=None)
    emptied = [forgotten, through_csv(forgotten), table.assign(circuit_origin="")]
    for rows in emptied:
        assert circuits.Circuit(rows).baseline is None
    assert circuits.Circuit(table[UNIT].assign(circuit_origin=None)).baseline is None
    with pytest.raises(lch.CentroidError, match="lost its circuit_origin column"):
        circuits.Circuit(table[UNIT])
    for damaged in (table["circuit_origin"][0][:-3], "[1]", '{"colour": 1}', 7):
        with pytest.raises(lch.CentroidError, match="to_frame didn't write"):
            circuits.Circuit(table.assign(circuit_origin=damaged))
