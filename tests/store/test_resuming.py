import errno
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import datasets
import pandas as pd
import pytest
import torch

import lch_lens as lch
from lch_lens import Span
from lch_lens.cli import main
from lch_lens.store import extractor
from tests import zoo
from tests.settings import assert_close
from tests.store.worker import job

ROOT = Path(__file__).parents[2]
TEXTS = [f"{prompt} {word}" for word in zoo.WORDS for prompt in zoo.PROMPTS]


def contents(store):
    return [tensor.tolist() for tensor in (store.read(), store.examples, store.positions, store.token_ids)]


def files(folder):
    return {path.name: (path.stat().st_ino, path.read_bytes()) for path in folder.iterdir() if "lock" not in path.name}


def launch(processes, *words):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [sys.executable, *([*torchrun, f"--nproc-per-node={processes}"] if processes > 1 else []), "-m", *words]
    environment = os.environ | ({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {})
    return subprocess.run(
        list(map(str, command)), cwd=ROOT, env=environment, capture_output=True, text=True, timeout=300
    )


@pytest.mark.parametrize("fatal", [1, 2, 5, 10], ids=["manifest", "first shard", "middle", "last manifest"])
@pytest.mark.slow
def test_a_killed_extraction_resumes(tmp_path, fatal):
    assert launch(1, "tests.store.worker", tmp_path / "killed", fatal).returncode == -signal.SIGKILL
    with pytest.raises(lch.DataError, match="unfinished|no manifest"):
        lch.CentroidStore(tmp_path / "killed")
    finished = {name: file for name, file in files(tmp_path / "killed").items() if name.startswith("shard")}
    assert len(finished) == max(0, fatal - 2)
    resumed, whole = job(tmp_path / "killed"), job(tmp_path / "whole")
    assert (contents(resumed), resumed.labels.tolist()) == (contents(whole), whole.labels.tolist())
    assert finished.items() <= files(resumed.path).items(), "finished shards should not be written again"
    assert files(resumed.path).keys() == files(whole.path).keys()


@pytest.mark.slow
def test_a_job_resumes_with_another_number_of_processes(tmp_path):
    expected = contents(job(tmp_path / "whole"))
    assert launch(1, "tests.store.worker", tmp_path / "up", 6).returncode
    assert launch(2, "tests.store.worker", tmp_path / "up", 0).returncode == 0
    assert contents(lch.CentroidStore(tmp_path / "up")) == expected
    assert launch(2, "tests.store.worker", tmp_path / "down", 4).returncode
    assert 0 < len(list((tmp_path / "down").glob("shard*"))) < 8
    assert contents(job(tmp_path / "down")) == expected


@pytest.mark.slow
def test_two_torchrun_processes_give_what_one_does(tmp_path):
    (tmp_path / "texts.txt").write_text("\n".join(TEXTS))
    model, data, common = zoo.checkpoint("gpt2"), str(tmp_path / "texts.txt"), ["--batch-size", "2", "--device", "cpu"]
    extract = ["extract", model, data, "--span", "mlp:1", *common, "--out"]
    sweep = ["sweep", model, "--data", data, "--pos", "all", "--n-samples", "4", *common, "--save"]
    for words in (extract, sweep):
        done = launch(2, "lch_lens", *words, tmp_path / f"{words[0]}-2")
        assert done.returncode == 0, done.stderr
        assert done.stdout.count("CentroidStore" if words is extract else "score") == 1
        assert main([*words, str(tmp_path / f"{words[0]}-1")]) == 0
    one, two = (lch.CentroidStore(tmp_path / f"extract-{n}") for n in (1, 2))
    assert contents(one)[1:] == contents(two)[1:]
    assert_close(two.read(), one.read(), torch.float64)
    one, two = (lch.Attribution.load(tmp_path / f"sweep-{n}") for n in (1, 2))
    assert one.settings == two.settings
    pd.testing.assert_frame_equal(one.to_frame(), two.to_frame(), rtol=1e-3)


def test_a_full_disk(tmp_path, monkeypatch):
    def sync(_):
        if len(list(tmp_path.glob("full/shard*"))) == 2:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", sync)
        with pytest.raises(OSError, match="No space left.*shard-0*8"):
            job(tmp_path / "full")
    assert len(files(tmp_path / "full")) == 3
    assert contents(job(tmp_path / "full", batch_size=2)) == contents(job(tmp_path / "whole"))


def test_full_shards_end_early_and_a_damaged_one_is_redone(tmp_path, monkeypatch):
    monkeypatch.setattr(extractor, "SHARD_BYTES", 90)
    expected = contents(job(tmp_path, shard_size=20))
    shards = sorted(tmp_path.glob("shard*"))
    assert len(shards) == 8
    shards[2].write_bytes(shards[2].read_bytes()[:100])
    shards[4].unlink()
    assert contents(job(tmp_path, shard_size=20)) == expected


def stream(texts):
    return datasets.Dataset.from_dict({"text": texts}).to_iterable_dataset()


@pytest.mark.parametrize("finished", [True, False])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"spans": Span.mlp(0)}, "spans"),
        ({"tokens": "last"}, "tokens"),
        ({"activations": True}, "activations"),
        ({"store_dtype": "float64"}, "dtype"),
        ({"prepend_bos": False}, "model_kwargs"),
        ({"readout": lambda end: end[..., 1].sum(dim=1)}, "readout function"),
        ({"model": "llama"}, "other weights"),
        ({"data": TEXTS[:-1]}, "other data"),
        ({"data": [*TEXTS[:-1], "a cat"]}, "other data"),
        ({"data": stream([*TEXTS[:5], "a cat", *TEXTS[6:]])}, "examples 0 to 15 differ"),
    ],
)
def test_another_extraction_is_refused_and_changes_nothing(tmp_path, options, message, finished):
    def extract(model="gpt2", **changes):
        arguments = {"data": TEXTS, "spans": Span.mlp(1), "readout": lambda end: end[..., 0].sum(dim=1)} | changes
        return lch.extract(zoo.shared("lens", model), out=tmp_path, **arguments)

    extract()
    if not finished:
        (tmp_path / "shard-000000000016.safetensors").unlink()
    before = files(tmp_path)
    with pytest.raises(lch.DataError, match=f"{message}.*overwrite"):
        extract(**options)
    assert files(tmp_path) == before
    (tmp_path / "notes.txt").write_text("mine")
    assert len(extract(**options, overwrite=True))
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_finished_store_is_left_alone(tmp_path):
    model = zoo.load("lens")
    lch.extract(model, stream(TEXTS), Span.mlp(1), tmp_path)
    before = files(tmp_path)
    lch.extract(model, stream(TEXTS), Span.mlp(1), tmp_path)
    with pytest.raises(lch.DataError, match="of 27 examples"):
        lch.extract(model, stream([*TEXTS, "a cat"]), Span.mlp(1), tmp_path)
    model.blocks[1].mlp.W_out.data[3, 3] += 0.125
    with pytest.raises(lch.DataError, match="other weights"):
        lch.extract(model, stream(TEXTS), Span.mlp(1), tmp_path)
    assert files(tmp_path) == before


@pytest.mark.parametrize("name", ["manifest.json", "thesis.tex"])
def test_a_folder_of_other_things_is_never_emptied(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(lch.DataError, match="isn't a centroid store"):
        job(tmp_path, overwrite=True)
    assert list(files(tmp_path)) == [name]


@pytest.mark.parametrize("remedy", ["correct", "cut"])
def test_the_work_before_a_long_text_is_not_lost(tmp_path, remedy):
    def extract(out, **options):
        return lch.extract(zoo.shared("lens"), tmp_path / "a.txt", Span.mlp(1), tmp_path / out, batch_size=2, **options)

    (tmp_path / "a.txt").write_text("\n".join([*TEXTS, "a" + " cat" * 20]))
    with pytest.raises(lch.DataError, match=r"22 tokens in line 28 of a.txt.*--max-tokens"):
        extract("store")
    finished = {name: file for name, file in files(tmp_path / "store").items() if name.startswith("shard")}
    options = {"max_tokens": zoo.N_CTX} if remedy == "cut" else {}
    if remedy == "correct":
        (tmp_path / "a.txt").write_text("\n".join([*TEXTS, "a cat", "a cat"]))
    assert contents(extract("store", **options)) == contents(extract("whole", **options))
    assert len(finished) == 13
    assert finished.items() <= files(tmp_path / "store").items()
