import pickle

import datasets
import pytest
import torch

import lch_lens as lch
from lch_lens.attribution import running_stats, sweep_runner
from tests import zoo
from tests.attribution import brute
from tests.settings import assert_close

SOME = [(1, neuron) for neuron in range(0, zoo.D_MLP, 9)]


@pytest.mark.parametrize("kind", ["list", "iterator", "dataset", "stream", "file"])
def test_a_dataset_gives_the_mean_over_its_tokens(kind, tmp_path):
    model, dataset = zoo.shared("lens"), datasets.Dataset.from_dict({"text": zoo.PROMPTS})
    (tmp_path / "a.txt").write_text("\n".join(zoo.PROMPTS))
    data = {"list": zoo.PROMPTS, "iterator": iter(zoo.PROMPTS), "dataset": dataset, "file": tmp_path / "a.txt"}
    result = lch.neuron_attribution(
        model, data.get(kind, dataset.to_iterable_dataset()), pos=[0, -1], radius=0, batch_size=2
    )
    rows = [
        brute.of("gpt2", model.to_tokens(text), ("mlp", 1), SOME, pos=pos) for text in zoo.PROMPTS for pos in (0, -1)
    ]
    assert_close(brute.picked(result, SOME), torch.cat(rows).mean(dim=0))
    assert result.settings.n_examples == 3


def test_progress(monkeypatch, capsys):
    monkeypatch.setattr(sweep_runner, "_QUIET_SECONDS", 0)
    for progress in (True, False):
        lch.neuron_attribution(zoo.shared("lens"), zoo.PROMPTS, batch_size=1, progress=progress)
        assert ("3/3" in capsys.readouterr().err) == progress


def test_only_keep_makes_memory_grow_and_it_has_a_limit(monkeypatch):
    monkeypatch.setattr(running_stats, "MOST_KEPT", 3000)
    model, texts = zoo.shared("lens"), zoo.PROMPTS * 20
    assert len(lch.neuron_attribution(model, texts, pos=None, radius=0, keep="position", batch_size=2).kept(0)) == 7
    with pytest.raises(lch.CentroidError, match="fewer layers"):
        lch.neuron_attribution(model, texts, radius=0, keep="example")


def test_a_batch_too_large_to_hold_at_every_position_is_cut(monkeypatch):
    model, sizes = zoo.load("lens"), []
    whole = lch.neuron_attribution(model, zoo.PROMPTS, pos=None, radius=0, keep="example")
    monkeypatch.setattr(sweep_runner, "_MOST_NEURON_INPUTS", 3000)
    monkeypatch.setattr(
        sweep_runner, "run", lambda *args, run=sweep_runner.run: sizes.append(len(args[1])) or run(*args)
    )
    cut = lch.neuron_attribution(model, zoo.PROMPTS, pos=None, radius=0, keep="example")
    assert sizes == [2, 1]
    assert_close(torch.tensor(cut.kept(1).to_numpy()), torch.tensor(whole.kept(1).to_numpy()))


def test_statistics_merged_from_other_processes_are_those_of_one():
    def accumulated(examples):
        stats = running_stats.RunningStats("a layer", n_samples=3, keep="example")
        for example in examples:
            rows = running_stats.ScoredRows.single(0, 0, torch.device("cpu"))
            chunk = running_stats.ScoreChunk(rows, 0, zoo.noise(1, 3, 5, seed=example).abs(), torch.ones(1, 3))
            stats.add([chunk], first_example=example, n_examples=1)
        stats.move_to_cpu()
        return pickle.loads(pickle.dumps(stats))

    merged = accumulated([])
    for share in ([0, 2], [], [1]):
        merged.merge(accumulated(share))
    torch.testing.assert_close(vars(merged.scores()), vars(accumulated([0, 1, 2]).scores()))
