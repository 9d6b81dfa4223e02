import json
import pickle
from dataclasses import asdict
from functools import partial
from unittest import mock

import pytest
import torch

import lch_lens as lch
from lch_lens import Span
from lch_lens.sae.training import run_folder, training_loop
from lch_lens.store import matching, shuffling
from lch_lens.store.label_tensors import encode_labels
from tests import oracle, zoo
from tests.settings import FIXTURES, assert_close

X = zoo.noise(23, 6)


@pytest.fixture
def store(tmp_path):
    data = [(row, index % 5) for index, row in enumerate(X)]
    return lch.extract(zoo.relu_net(), data, Span(), tmp_path, activations=True, shard_size=4)


@pytest.mark.parametrize(
    "rows", [0, -1, slice(3, 18, 2), slice(5, 5), [22, 0, 9, 9], [], torch.arange(23) % 3 == 0], ids=str
)
def test_rows_are_indexed_as_a_tensors_are(store, rows):
    assert torch.equal(store[rows], store.read()[rows])


@pytest.mark.parametrize("rows", [23, [0, -24], 1.5, torch.ones(3, dtype=torch.bool)], ids=str)
def test_rows_that_do_not_exist(store, rows):
    with pytest.raises(IndexError, match="23 rows"):
        store[rows]


def test_shuffled_batches_keep_everything_aligned(store):
    centroids, outputs = oracle.gradient(oracle.in_float64(zoo.relu_net()), X, "", ""), zoo.relu_net()(X)
    state, batches = torch.get_rng_state(), list(store.batches(5, seed=3))
    for batch in batches:
        assert_close(batch.centroids, centroids[batch.examples], torch.float32)
        assert_close(batch.activations, outputs[batch.examples], torch.float32)
        assert torch.equal(batch.labels, batch.examples % 5)
    order, again, other = ([i for b in store.batches(7, seed=seed) for i in b.examples.tolist()] for seed in (3, 3, 4))
    assert order == again == torch.cat([batch.examples for batch in batches]).tolist() != other
    assert sorted(order) == list(range(23)) != order
    assert torch.equal(state, torch.get_rng_state())


def test_a_store_can_be_sent_to_a_worker(store):
    store.read()
    assert torch.equal(pickle.loads(pickle.dumps(store))[3], store[3])


def test_editing_what_was_read_leaves_the_store_alone(store):
    before = store.read().clone()
    for rows in (None, slice(2), 1):
        store.read(rows).zero_()
    assert torch.equal(store.read(), before)


def test_a_store_that_is_damaged_or_newer_says_so(store):
    shard, manifest = store.path / "shard-000000000004.safetensors", store.path / "manifest.json"
    content = json.loads(manifest.read_text())
    for path, damage, message in (
        (shard, shard.read_bytes()[:-8], "truncated"),
        (shard, (store.path / "shard-000000000008.safetensors").read_bytes(), "written as"),
        (manifest, json.dumps(content | {"version": 5}).encode(), "newer"),
        (manifest, json.dumps(content | {"shards": None}).encode(), "checksum differs"),
        (manifest, manifest.read_bytes()[:50], "damaged"),
    ):
        whole = path.read_bytes()
        path.write_bytes(damage)
        with pytest.raises(lch.DataError, match=message):
            lch.CentroidStore(store.path)
        path.write_bytes(whole)
    shard.unlink()
    with pytest.raises(lch.DataError, match="missing"):
        lch.CentroidStore(store.path)
    with pytest.raises(lch.DataError, match="isn't a centroid store"):
        lch.CentroidStore(store.path / "nowhere")


def test_a_store_of_version_1_opens():
    path = FIXTURES / "store-1"
    store = lch.CentroidStore(path, Span.mlp(1))
    inputs = [torch.tensor([[0, *zoo.tokenizer().encode(text)]]) for text in zoo.PROMPTS]
    for span, points in ((None, ("mlp", 1)), (Span.blocks(0, 1), ("blocks", 0, 1))):
        pairs = [oracle.trace(oracle.model("gpt2"), input, *oracle.paths("gpt2", *points)) for input in inputs]
        centroids = [torch.autograd.grad(end.sum(), start)[0][0] for start, end in pairs]
        assert_close(store.read(span=span), torch.cat(centroids), torch.float32)
        assert_close(store.read(span=span, activations=True), torch.cat([end[0] for _, end in pairs]), torch.float32)
    assert torch.equal(store.token_ids, torch.cat(inputs, dim=1)[0])
    assert (store.classes, store.labels[store.positions == 0].tolist()) == (["pet", "wild"], [0, 1, 0])
    with pytest.raises(lch.SpanError, match="span="):
        lch.CentroidStore(path).read()


@pytest.mark.parametrize(
    ("labels", "values", "classes"),
    [
        ([True, False], [1, 0], None),
        ([[1, 0], [0.5, 2]], [[1, 0], [0.5, 2]], None),
        (["b", "a"], [1, 0], ["a", "b"]),
        ([None, 1], [1, 0], ["1", "null"]),
        ([[1], [1, 2]], [1, 0], ["[1, 2]", "[1]"]),
        ([2**70, 0], [1, 0], ["0", str(2**70)]),
    ],
)
def test_labels_that_no_tensor_holds_become_classes(labels, values, classes):
    encoded = encode_labels(labels, None)
    assert (encoded.values.tolist(), encoded.classes) == (values, classes)


def test_running_out_of_memory_does_not_turn_numbers_into_classes(monkeypatch):
    make_tensor = torch.tensor

    def fail_for_floats(values, **keywords):
        if isinstance(values[0], float):
            raise RuntimeError("can't allocate memory")
        return make_tensor(values, **keywords)

    monkeypatch.setattr(torch, "tensor", fail_for_floats)
    with pytest.raises(RuntimeError, match="allocate"):
        encode_labels([0.5, 2.5], None)


@pytest.fixture
def small_windows(monkeypatch):
    """Return a function after which a window holds 12 rows of a store, as 4 runs of 3."""

    def shrink(store):
        row = next(store.batches(1))
        monkeypatch.setattr(shuffling, "WINDOW_BYTES", 12 * (row.centroids.nbytes + row.activations.nbytes))
        monkeypatch.setattr(shuffling, "RUNS_IN_A_WINDOW", 4)

    return shrink


def test_a_store_that_fits_in_a_window_is_shuffled_row_by_row(store):
    order = torch.cat([batch.examples for batch in store.batches(5, seed=3)])
    assert torch.equal(order, torch.randperm(23, generator=torch.Generator().manual_seed(3)))


def test_a_larger_store_is_read_in_runs(store, small_windows):
    small_windows(store)
    test_shuffled_batches_keep_everything_aligned(store)
    order = torch.cat([batch.examples for batch in store.batches(5)])
    assert len((order[:11] // 3).unique()) == 4


def test_rows_in_runs_are_well_mixed():
    """A store of 4 GB, whose texts have 256 rows and are sorted into halves, as by a label."""
    n_rows = 2**19
    generator = torch.Generator().manual_seed(0)
    batches = shuffling.Windows(n_rows, 8192).shuffled(partial(torch.randperm, generator=generator)).view(-1, 256)
    assert torch.equal(batches.flatten().sort().values, torch.arange(n_rows))
    # Rows that were drawn one by one would come from 241 texts, and the share would have a deviation of 0.031.
    assert min(len((batch // 256).unique()) for batch in batches[::16]) > 200
    assert (batches < n_rows // 2).float().mean(dim=1).std() < 0.035


class Interrupted(Exception):
    pass


@pytest.mark.parametrize("began_in_runs", [True, False], ids=["a new checkpoint", "a released one"])
def test_training_resumes_in_the_order_that_it_began_in(began_in_runs, store, small_windows, tmp_path, monkeypatch):
    options = {"d_sae": 8, "k": 2, "training_tokens": 64, "train_batch_size": 4, "buffer_size": 5, "held_out": 0}
    train = partial(lch.train_sae, None, store, progress=False, **options)
    monkeypatch.setattr(matching, "_ROWS_AT_ONCE", 5)
    monkeypatch.setattr(training_loop, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(training_loop, "TRAINING_PER_WRITING", 0)
    row_by_row = train().W_dec
    if began_in_runs:
        small_windows(store)
    expected = train().W_dec
    assert torch.equal(expected, row_by_row) != began_in_runs

    def record_place(place):
        if not isinstance(place, run_folder.StreamPlace):
            return asdict(place)
        if (place.cursor, place.batch) == (10, 2):
            raise Interrupted
        return {name: value for name, value in vars(place).items() if began_in_runs or name != "in_runs"}

    with mock.patch.object(run_folder, "asdict", record_place), pytest.raises(Interrupted):
        train(out=tmp_path / "sae")
    small_windows(store)
    assert torch.equal(train(out=tmp_path / "sae").W_dec, expected)
