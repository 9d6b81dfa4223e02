"""Stored data that is damaged, or from another run, is never returned."""

import gc
import json
import random
import shutil
import subprocess
import sys
import weakref
from pathlib import Path
from unittest import mock

import datasets
import pytest
import torch

import lch_lens as lch
from lch_lens import Span, circuits
from lch_lens.data import locking
from lch_lens.store import store_format
from tests import zoo
from tests.sae.training.test_training import SMALL, SPAN, TEXTS, killed
from tests.settings import FIXTURES, assert_close
from tests.store.test_resuming import contents, files
from tests.store.worker import job

SHARD = "shard-000000000004.safetensors"
TRAINING = SMALL | {"training_tokens": 640}


def assert_damage_is_noticed_or_harmless(path, read, count=60):
    whole, expected, rng, noticed = path.read_bytes(), read(), random.Random(0), 0
    header = len(whole) if path.suffix == ".json" else 8 + int.from_bytes(whole[:8], "little")
    for trial in range(count):
        at, damaged = rng.randrange(header if trial % 2 else len(whole)), bytearray(whole)
        damaged[at : at + 1] = [whole[at] ^ 1 << rng.randrange(8)]
        if not trial % 5:
            damaged[at : at + 32] = bytes(len(whole[at : at + 32]))
        path.unlink()
        path.write_bytes(damaged)
        try:
            assert read() == expected, f"byte {at}"
        except lch.DataError:
            noticed += 1
    assert noticed > count // 2


@pytest.mark.parametrize("name", [SHARD, "manifest.json"])
def test_damage_to_a_store(name, tmp_path):
    def read():
        store = lch.CentroidStore(tmp_path)
        return contents(store), store.labels.tolist(), store.metadata

    job(tmp_path)
    assert_damage_is_noticed_or_harmless(tmp_path / name, read, 200)


def test_damage_to_a_sweep_a_cache_or_a_circuit(tmp_path):
    model, path = zoo.shared("lens", "gpt2", torch.float32), tmp_path / "a"
    lch.neuron_attribution(model, "a cat", radius=0).save(path)
    assert_damage_is_noticed_or_harmless(
        path, lambda: ((r := lch.Attribution.load(path)).to_frame().to_json(), r.settings)
    )
    lch.run_with_centroid_cache(model, "a cat")[2].save(path)
    assert_damage_is_noticed_or_harmless(path, lambda: lch.CentroidCache.load(path)["mlp", 1].tolist())
    circuits.Circuit([("heads", 1, 0)]).save(path)
    assert_damage_is_noticed_or_harmless(path, lambda: circuits.Circuit.load(path).to_frame().to_json())


@pytest.mark.parametrize("name", ["checkpoint.safetensors", "sae_weights.safetensors", "cfg.json"])
def test_damage_to_a_training_run(name, tmp_path, monkeypatch):
    store, out = lch.extract(zoo.shared("lens"), TEXTS[:60], SPAN, tmp_path / "store"), tmp_path / "sae"
    if is_unfinished := name.startswith("checkpoint"):
        killed(monkeypatch, 3, None, store, out=out, **TRAINING)
    else:
        lch.train_sae(None, store, out=out, **TRAINING)

    def read():
        copy = shutil.copytree(out, tmp_path / "copy") if is_unfinished else out
        try:
            return lch.train_sae(None, store, out=copy, **TRAINING).W_dec.tolist()
        finally:
            shutil.rmtree(tmp_path / "copy", ignore_errors=True)

    assert_damage_is_noticed_or_harmless(out / name, read, 30)


@pytest.mark.parametrize("is_finished", [True, False])
@pytest.mark.parametrize("fault", ["a flipped bit", "another store's"])
def test_running_again_redoes_a_bad_shard(fault, is_finished, tmp_path):
    expected, path = contents(job(tmp_path / "a")), tmp_path / "a" / SHARD
    if fault == "a flipped bit":
        content = path.read_bytes()
        content = content[:-2] + bytes([content[-2] ^ 1]) + content[-1:]
    else:
        content = (job(tmp_path / "b", readout=[1.0, 2.0]).path / SHARD).read_bytes()
    path.write_bytes(content)
    with pytest.raises(lch.DataError, match="redoes only that shard"):
        lch.CentroidStore(tmp_path / "a").read()
    if not is_finished:
        (manifest := store_format.Manifest.read(tmp_path / "a")).shards = None
        manifest.write(tmp_path / "a")
    assert contents(job(tmp_path / "a")) == expected


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_one_ablated_neuron_is_another_run(dtype, tmp_path):
    config = zoo.ARCHITECTURES["gpt2"].options | {"n_inner": 2048}
    kind = type(zoo.plain("gpt2"))
    model, rows = zoo.placed(zoo.randomised(kind(kind.config_class(**config))), dtype), list(zoo.tokens(24))
    runs = [
        lambda: lch.extract(model, rows, SPAN, tmp_path / "store"),
        lambda: lch.train_sae(model, rows, SPAN, out=tmp_path / "sae", **TRAINING),
    ]
    for run in (*runs, *runs):
        run()
    model.transformer.h[1].mlp.act.register_forward_hook(lambda _, __, post: post * (torch.arange(2048) != 7).to(post))
    for run in runs:
        with pytest.raises(lch.DataError, match="other (data, )?hooks"):
            run()


def test_another_dataset_or_bos_is_another_run(tmp_path):
    def train(texts, **options):
        data = datasets.Dataset.from_dict({"text": texts})
        return lch.train_sae(zoo.shared("lens"), data, SPAN, out=tmp_path, **TRAINING, **options)

    assert torch.equal(train(TEXTS[:50]).W_dec, train(TEXTS[:50]).W_dec)
    with pytest.raises(lch.DataError, match="other data"):
        train([*TEXTS[:49], "a dog"])
    with pytest.raises(lch.DataError, match="prepend_bos"):
        train(TEXTS[:50], prepend_bos=False)


def test_a_folder_is_one_jobs_until_its_last_process_dies(tmp_path):
    hold = "import filelock, sys; lock = filelock.FileLock(sys.argv[1]); lock.acquire(); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", hold, tmp_path / ".lock-1"], **pipes) as survivor:
        survivor.stdout.readline()
        with pytest.raises(lch.DataError, match="Another job"):
            job(tmp_path)
        with pytest.raises(lch.DataError, match="Another job"):
            lch.train_sae(zoo.shared("lens"), TEXTS, SPAN, out=tmp_path, **TRAINING)
        survivor.kill()

    refusals = []

    def meanwhile(end):
        if (tmp_path / "manifest.json").exists():  # One example is tried before the folder is touched.
            with pytest.raises(lch.DataError, match="Another job") as refusal:
                job(tmp_path, overwrite=True)
            refusals.append(refusal)
        return end.sum(dim=1)

    assert len(job(tmp_path, readout=meanwhile)) == 30
    assert refusals


def test_an_open_store_never_gives_its_successors_rows(tmp_path):
    store = job(tmp_path)
    first = store[:4].clone()
    job(tmp_path, readout=[1.0, 2.0], overwrite=True)
    assert torch.equal(store[:4], first)
    with pytest.raises(lch.DataError, match="overwritten"):
        store.read()


@pytest.mark.parametrize("name", ["sae_weights.safetensors", "activations/sae_weights.safetensors"])
def test_weights_that_we_did_not_write_stay(name, tmp_path):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    with pytest.raises(lch.DataError, match="didn't write"):
        lch.train_sae(zoo.shared("lens"), TEXTS, SPAN, out=tmp_path, activations=True, **TRAINING)
    assert (tmp_path / name).read_text() == "mine"


def test_a_killed_overwrite_goes_on(tmp_path, monkeypatch):
    model, options = zoo.shared("lens"), TRAINING | {"out": tmp_path / "sae", "overwrite": True}
    lch.train_sae(model, TEXTS[1:], SPAN, **options)
    steps = []
    for _ in range(2):
        killed(monkeypatch, 3, model, TEXTS, SPAN, **options)
        with store_format.safetensors.safe_open(tmp_path / "sae" / "checkpoint.safetensors", "pt") as file:
            steps.append(json.loads(file.metadata()["state"])["trainers"][0]["n_training_steps"])
    assert steps[1] == 2 * steps[0] > 0

    job(tmp_path / "store")
    (manifest := store_format.Manifest.read(tmp_path / "store")).shards = None
    manifest.write(tmp_path / "store")
    before = files(tmp_path / "store")[SHARD]
    job(tmp_path / "store", overwrite=True)
    assert files(tmp_path / "store")[SHARD] == before


def test_overwrite_replaces_a_damaged_manifest(tmp_path):
    expected = contents(job(tmp_path))
    (tmp_path / "manifest.json").write_text("{")
    with pytest.raises(lch.DataError, match="damaged.*overwrite"):
        job(tmp_path)
    assert contents(job(tmp_path, overwrite=True)) == expected


def test_a_read_only_folder_is_met_before_the_work(tmp_path, monkeypatch):
    expected = contents(job(tmp_path / "done"))
    monkeypatch.setattr(locking, "is_writable", lambda folder: False)  # Permissions don't bind root.
    assert contents(job(tmp_path / "done")) == expected
    with pytest.raises(lch.DataError, match="read-only"):
        job(tmp_path / "new")
    with pytest.raises(lch.DataError, match="read-only"):
        lch.train_sae(zoo.shared("lens"), TEXTS, SPAN, out=tmp_path / "sae", training_tokens=10**9)


def test_inputs_are_let_go_with_their_batch(tmp_path):
    alive, most = weakref.WeakSet(), []

    class Photos(torch.utils.data.Dataset):
        def __len__(self):
            return 64

        def __getitem__(self, index):
            gc.collect(0)
            most.append(len(alive))
            alive.add(pixels := zoo.noise(3, 8, 8, seed=index))
            return pixels

    lch.extract(zoo.shared("module", "vit"), Photos(), SPAN, tmp_path, tokens="cls", batch_size=4, shard_size=64)
    assert max(most) <= 12


def test_an_unfinished_store_of_version_1_resumes(tmp_path):
    kept = lch.CentroidStore(FIXTURES / "store-1")
    shutil.copytree(kept.path, tmp_path, dirs_exist_ok=True)
    (tmp_path / "shard-000000000002.safetensors").unlink()
    (tmp_path / "manifest.json").write_text(
        json.dumps(json.loads((tmp_path / "manifest.json").read_text()) | {"shards": None})
    )
    model, data = (
        zoo.shared("bridge", "gpt2", torch.float32),
        list(zip(zoo.PROMPTS, ["pet", "wild", "pet"], strict=True)),
    )
    before = files(tmp_path)["shard-000000000000.safetensors"]
    store = lch.extract(model, data, [Span.mlp(1), Span.blocks(0, 1)], tmp_path, activations=True)
    assert files(tmp_path)["shard-000000000000.safetensors"] == before
    assert_close(store.read(span=Span.mlp(1)), kept.read(span=Span.mlp(1)), torch.float32)


def test_a_store_of_version_3_opens(tmp_path):
    kept, fresh = lch.CentroidStore(FIXTURES / "store-3"), job(tmp_path, shard_size=16)
    assert_close(kept.read(), fresh.read(), torch.float32)
    assert kept.labels.tolist() == [index % 3 for index in range(30)]


@pytest.mark.parametrize("error", [FileNotFoundError("No such file or directory"), RuntimeError("unable to mmap")])
def test_a_shard_that_cannot_be_opened_is_not_called_damaged_or_deleted(tmp_path, monkeypatch, error):
    job(tmp_path)
    before, real = files(tmp_path), store_format.safetensors.safe_open

    def opened(path, *args):
        if Path(path).name == SHARD:
            raise error
        return real(path, *args)

    monkeypatch.setattr(store_format.safetensors, "safe_open", opened)
    for call in (lch.CentroidStore, job):
        with pytest.raises(OSError, match="is whole"):
            call(tmp_path)
    assert files(tmp_path) == before


def test_a_damaged_shard_is_kept_until_it_is_replaced(tmp_path, monkeypatch):
    expected = job(tmp_path).read()
    (tmp_path / SHARD).write_bytes(damaged := (tmp_path / SHARD).read_bytes()[:-1])
    with monkeypatch.context() as patch:
        patch.setattr(store_format.ShardWriter, "write", mock.Mock(side_effect=OSError("No space left")))
        with pytest.raises(OSError, match="No space"):
            job(tmp_path)
    assert damaged in [path.read_bytes() for path in tmp_path.iterdir()]
    assert torch.equal(job(tmp_path).read(), expected)
    assert damaged not in [path.read_bytes() for path in tmp_path.iterdir()]


def test_a_file_that_is_being_replaced_loads_whole(tmp_path):
    versions = [lch.neuron_attribution(zoo.shared("lens"), "a cat", list(range(n)), radius=0) for n in (1, 3)]
    versions[0].save(path := tmp_path / "a.safetensors")
    versions[1].save(tmp_path / "b.safetensors")
    swap = (
        "import os, pathlib\nboth = [pathlib.Path(name + '.safetensors').read_bytes() for name in 'ab']\n"
        "print(flush=True)\n"
        "while True:\n  both.reverse(); pathlib.Path('c').write_bytes(both[0]); os.replace('c', 'a.safetensors')"
    )
    with subprocess.Popen([sys.executable, "-c", swap], cwd=tmp_path, stdout=subprocess.PIPE) as writer:
        try:
            writer.stdout.readline()
            assert {len(lch.Attribution.load(path)) for _ in range(300)} <= {1, 3}
        finally:
            writer.kill()


@pytest.mark.parametrize("error", [locking.filelock.Timeout("a"), OSError(37, "No locks available")])
def test_a_lock_that_cannot_be_had_is_named(tmp_path, monkeypatch, error):
    monkeypatch.setattr(locking.filelock.FileLock, "acquire", mock.Mock(side_effect=error))
    with pytest.raises(lch.DataError, match=r"\.lock-0"):
        job(tmp_path)
