"""Corpora as they come: long and empty documents, packing, and several processes."""

import pandas as pd
import pytest
import sae_lens
import torch
from sae_lens.tokenization_and_batching import concat_and_batch_sequences

import lch_lens as lch
from lch_lens import Span
from lch_lens.cli import main
from lch_lens.sae.training.trainer import Plan, finished_sae
from tests import oracle, zoo
from tests.sae import corpus
from tests.settings import FIXTURES, assert_close, torchrun

SPAN, POINTS = Span.mlp(1), oracle.paths("gpt2", "mlp", 1)
DOCUMENTS = ["the cat sat", "", "a dog" + " ran on a mat" * 5, "an", "the dog<|endoftext|>a cat"]
SMALL = {"d_sae": 8, "k": 2, "progress": False, "held_out": 0}


def model():
    return zoo.shared("lens", "gpt2", torch.float32)


def ids(text):
    return torch.tensor(zoo.tokenizer().encode(text), dtype=torch.long)


def trained_rows(monkeypatch, count, **options):
    seen, step = [], sae_lens.SAETrainer.step
    monkeypatch.setattr(sae_lens.SAETrainer, "step", lambda self, rows: seen.append(rows) or step(self, rows))
    return lch.train_sae(
        model(), DOCUMENTS, SPAN, training_tokens=count, train_batch_size=count, **SMALL, **options
    ), seen[0]


def assert_same_rows(found, contexts):
    expected = torch.cat(
        [oracle.gradient(oracle.model("gpt2"), tokens[None], *POINTS)[0, tokens != 0] for tokens in contexts]
    )
    assert_close(found.sort(dim=0).values, expected.sort(dim=0).values, torch.float32)


def test_training_splits_a_long_document_skips_an_empty_one_and_leaves_out_every_bos(monkeypatch):
    pieces = [torch.cat([torch.tensor([0]), part]) for text in DOCUMENTS if text for part in ids(text).split(15)]
    with pytest.warns(UserWarning, match="1 empty"):
        sae, rows = trained_rows(monkeypatch, sum(int(piece.count_nonzero()) for piece in pieces))
    assert_same_rows(rows, pieces)
    assert sae.cfg.metadata.lch_lens["n_empty"] == 1


@pytest.mark.parametrize("is_the_fixture", [False, True])
def test_packing_is_saelenss_and_keeps_where_each_token_came_from(is_the_fixture, tmp_path, monkeypatch):
    if is_the_fixture:
        store = lch.CentroidStore(FIXTURES / "store-2")
    else:
        store = lch.extract(model(), DOCUMENTS, SPAN, tmp_path / "a", pack=6, shard_size=2)
    contexts = [store.token_ids[store.examples == index] for index in store.examples.unique()]
    theirs = concat_and_batch_sequences(
        map(ids, filter(None, DOCUMENTS)), 6, begin_batch_token_id=0, sequence_separator_token_id=0
    )
    assert [each.tolist() for each in contexts if len(each) == 6] == [each.tolist() for each in theirs]
    for index, text in enumerate(DOCUMENTS):
        own = store.documents == index
        assert (store.token_ids[own].tolist(), store.document_positions[own].tolist()) == (
            ids(text).tolist(),
            list(range(len(ids(text)))),
        )
    assert_same_rows(store.read(store.token_ids != 0), contexts)
    if not is_the_fixture:
        assert_same_rows(trained_rows(monkeypatch, int(store.token_ids.count_nonzero()), pack=6)[1], contexts)
        sae = lch.train_sae(None, store, training_tokens=64, **SMALL)
        assert len(lch.sae.encode(sae, model(), store)) == store.token_ids.count_nonzero()
        with pytest.raises(lch.DataError, match="pack = 6"):
            lch.extract(model(), DOCUMENTS, SPAN, tmp_path / "a", pack=8)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pack": 17}, "16 or less"),
        ({"pack": 8, "max_tokens": 4}, "Choose one"),
        ({"pack": 8, "tokens": "last"}, "'all'"),
    ],
)
def test_mistakes_in_packing(options, message, tmp_path):
    with pytest.raises(lch.CentroidError, match=message):
        lch.extract(model(), DOCUMENTS, SPAN, tmp_path, **options)


@pytest.mark.slow
def test_two_processes_train_the_sae_that_one_does(tmp_path):
    pd.DataFrame({"text": DOCUMENTS + corpus.texts(60), "n": 1}).to_csv(tmp_path / "a.csv")
    words = [
        "train-sae",
        zoo.checkpoint("gpt2"),
        str(tmp_path / "a.csv"),
        "--span",
        "mlp:1",
        "--d-sae",
        "16",
        "--k",
        "2",
    ]
    words += ["--training-tokens", "1500", "--buffer-size", "200", "--batch-size", "5", "--device", "cpu"]
    assert main([*words, "--out", str(tmp_path / "one"), "--html", str(tmp_path / "a.html")]) == 0
    printed = torchrun(*words, "--out", tmp_path / "two")
    one, two = (sae_lens.SAE.load_from_disk(tmp_path / name) for name in ("one", "two"))
    assert printed.count("An SAE of 16 latents") == 1
    assert_close(two.W_dec, one.W_dec, torch.float32)
    report, expected = (sae.cfg.metadata.lch_lens["held_out"] for sae in (two, one))
    figures = {name: value for name, value in expected.items() if isinstance(value, int | float)}
    assert {"kl", "explained_variance"} <= figures.keys()
    assert {name: report[name] for name in figures} == pytest.approx(figures, rel=1e-3, abs=1e-3)


@pytest.mark.usefixtures("signal_handlers")
def test_stepping_the_trainer_from_outside_is_saelenss_own_fit(monkeypatch):
    seen, step, make, first = [], sae_lens.SAETrainer.step, Plan.make_trainer, []
    with monkeypatch.context() as patch:
        patch.setattr(sae_lens.SAETrainer, "step", lambda self, rows: seen.append(rows) or step(self, rows))
        patch.setattr(
            Plan, "make_trainer", lambda *args, **kwargs: first.append(make(*args, **kwargs)) or make(*args, **kwargs)
        )
        ours = lch.train_sae(model(), corpus.texts(), SPAN, training_tokens=64 * 120, **SMALL)
    (trainer,) = first
    trainer.data_provider = iter(seen)
    trainer.fit()  # It folds the scale in itself.
    trainer.activation_scaler.scaling_factor = 1.0
    assert_close(finished_sae(trainer, seen[0]).W_enc, ours.W_enc, torch.float32)


def test_a_trainer_that_has_changed_is_named(monkeypatch):
    monkeypatch.delattr(sae_lens.SAETrainer, "maybe_reset_sparsity")
    with pytest.raises(lch.CentroidError, match="has no maybe_reset_sparsity"):
        lch.train_sae(model(), corpus.texts(), SPAN, training_tokens=64, **SMALL)
