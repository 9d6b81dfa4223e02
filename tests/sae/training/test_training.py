import json
import shutil
import subprocess
import sys

import datasets
import pytest
import sae_lens
import safetensors.torch
import torch
import wandb

import lch_lens as lch
from lch_lens import Span
from lch_lens.cli import main
from lch_lens.sae.training import row_stream, run_folder, training_loop
from tests import oracle, zoo
from tests.sae import corpus
from tests.settings import FIXTURES, assert_close

SPAN, TEXTS = Span.mlp(1), corpus.texts()
FEW_TEXTS = TEXTS[:40]
SMALL = {"d_sae": 64, "k": 8, "training_tokens": 64 * 150, "lr": 1e-2, "progress": False}


def explained(sae, rows):
    rows = rows.flatten(end_dim=-2).to(sae.W_dec)
    return float(1 - (sae(rows).detach() - rows).square().sum() / (rows - rows.mean(0)).square().sum())


def true_rows(name, input):
    return oracle.gradient(oracle.model(name), input, *oracle.paths(name, "mlp", 1))


@pytest.mark.parametrize("host", ["bridge", "module", "hooked", "processed bridge"])
def test_text(host, tmp_path):
    lch.train_sae(
        zoo.shared(host), TEXTS, SPAN, out=tmp_path, processor=zoo.tokenizer() if host == "module" else None, **SMALL
    )
    sae = sae_lens.SAE.load_from_disk(tmp_path)
    assert explained(sae, true_rows("gpt2", zoo.tokens(32, 8))[:, 1:]) > 0.3
    recorded = sae.cfg.metadata.lch_lens
    assert (recorded["span"], recorded["readout"]) == ({"mlp": [1]}, None)
    assert recorded["held_out"]["centroid_explained_variance"] > 0.5
    assert sorted(path.name for path in tmp_path.glob("[!.]*")) == [
        "cfg.json",
        "output_decoder.safetensors",
        "sae_weights.safetensors",
    ]


@pytest.mark.parametrize(("host", "name"), [("bridge", "vit"), ("module", "dinov2"), ("prisma", "vit")])
def test_images(host, name):
    model, held_out = zoo.shared(host, name), zoo.noise(32, 3, 8, 8, seed=2)
    sae = lch.train_sae(model, zoo.noise(200, 3, 8, 8), SPAN, tokens="patches", **SMALL)
    rows = lch.compute_centroids(model, zoo.placed(held_out), SPAN) if host == "prisma" else true_rows(name, held_out)
    assert explained(sae, rows[:, 1:]) > 0.3


def test_a_plain_network():
    net = zoo.placed(zoo.relu_net())
    sae = lch.train_sae(net, zoo.noise(2000, 6), Span(), **SMALL | {"k": 4, "batch_size": 500})
    assert explained(sae, oracle.gradient(oracle.in_float64(zoo.relu_net()), zoo.noise(99, 6, seed=3), "0", "4")) > 0.5


@pytest.mark.slow
def test_saelens_alone_opens_it(tmp_path):
    sae = lch.train_sae(zoo.shared("lens"), TEXTS, SPAN, out=tmp_path, **SMALL | {"training_tokens": 640})
    script = (
        "import sys, torch, sae_lens; sys.modules['lch_lens'] = None;"
        "print(sae_lens.SAE.load_from_disk(sys.argv[1])(torch.ones(16)).tolist())"
    )
    printed = subprocess.run(
        [sys.executable, "-c", script, tmp_path], capture_output=True, text=True, check=True
    ).stdout
    assert_close(torch.tensor(json.loads(printed)), sae(torch.ones(16).to(sae.W_dec)), torch.float32)


def test_only_the_activation_sae_is_spliced_in(tmp_path):
    zoo.require_lens(4)
    model, tokens = (
        sae_lens.SAETransformerBridge.boot_transformers(zoo.checkpoint("gpt2"), device="cpu"),
        zoo.tokens(32, 8),
    )
    centroid_sae = lch.train_sae(model, TEXTS, SPAN, out=tmp_path, activations=True, **SMALL)
    matched = sae_lens.SAE.load_from_disk(tmp_path / "activations")
    outputs = oracle.trace(oracle.model("gpt2"), tokens, *oracle.paths("gpt2", "mlp", 1))[1].detach()
    assert explained(matched, outputs[:, 1:]) > 0.3
    before = model(tokens)
    model.add_sae(centroid_sae)
    assert torch.equal(model(tokens), before)
    model.add_sae(matched)
    assert not torch.equal(model(tokens), before)


def test_both_saes_come_from_one_pass_which_is_reused(tmp_path):
    model, seen = zoo.load("module"), []
    model.register_forward_pre_hook(lambda _, args: seen.append(len(args[0])))
    lch.train_sae(
        model, zoo.tokens(50, 8), SPAN, out=tmp_path, activations=True, held_out=0, **SMALL | {"training_tokens": 1280}
    )
    # One example shows whether this hook changes the model, and the folder records the answers to eight.
    # The decoder to the output then takes a pass over the 50 examples.
    # Another looks for sinks.
    assert sum(seen) == 50 + 1 + 8 + 2 * 50


@pytest.mark.parametrize("kind", ["list", "file", "stream", "store"])
def test_rows_leave_out_padding_bos_and_held_out_examples(kind, tmp_path, monkeypatch):
    model, data, seen = zoo.shared("lens", "gpt2", torch.float32), FEW_TEXTS, []
    if kind == "file":
        (data := tmp_path / "a.txt").write_text("\n".join(FEW_TEXTS))
    elif kind == "stream":
        data = datasets.Dataset.from_dict({"text": data}).to_iterable_dataset()
    elif kind == "store":
        data = lch.extract(model, data, SPAN, tmp_path / "store", progress=False)
    step = sae_lens.SAETrainer.step
    monkeypatch.setattr(sae_lens.SAETrainer, "step", lambda self, rows: seen.append(rows) or step(self, rows))
    sae = lch.train_sae(model, data, SPAN, held_out=0.25, buffer_size=100, **SMALL | {"training_tokens": 1280})
    trained = torch.cat(seen).cpu().double()
    rows = [true_rows("gpt2", model.to_tokens(text))[0, 1:] for text in FEW_TEXTS]
    assert (torch.cdist(trained, torch.cat(rows)).amin(dim=1) < 1e-3).all()
    # Texts that start alike share their first rows, so an example is known by its last.
    unseen = [own for own in rows if torch.cdist(own[-1:], trained).min() > 1e-3]
    assert len(unseen) == 10
    assert sae.cfg.metadata.lch_lens["held_out"]["rows"] == sum(map(len, unseen))
    assert sae.cfg.metadata.lch_lens["held_out"]["centroid_explained_variance"] == pytest.approx(
        explained(sae, torch.cat(unseen)), abs=1e-3
    )


def killed(monkeypatch, after, *arguments, **options):
    """Run until the stream has given so many batches, with a checkpoint at each of the last steps."""
    give, save, n_left = row_stream.RowStream.__next__, run_folder.RunFolder.save_checkpoint, after

    def dying(stream):
        nonlocal n_left
        if n_left == 0:
            raise KeyboardInterrupt
        n_left -= 1
        return give(stream)

    with monkeypatch.context() as patch:
        patch.setattr(run_folder.RunFolder, "save_checkpoint", lambda *state: save(*state) if n_left < 2 else None)
        patch.setattr(training_loop, "CHECKPOINT_SECONDS", 0)
        patch.setattr(training_loop, "TRAINING_PER_WRITING", 0)
        patch.setattr(row_stream.RowStream, "__next__", dying)
        with pytest.raises(KeyboardInterrupt):
            lch.train_sae(*arguments, **options)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("list", {"buffer_size": 300}),
        ("list", {"architecture": "batchtopk"}),
        ("file", {"buffer_size": 300, "architecture": "standard", "k": None, "sae_options": {"l1_warm_up_steps": 50}}),
        ("store", {}),
    ],
)
def test_a_resumed_run_ends_where_an_uninterrupted_one_does(kind, options, tmp_path, monkeypatch):
    model, data = zoo.shared("lens"), TEXTS[:100]
    if kind == "file":
        (data := tmp_path / "a.txt").write_text("\n".join(TEXTS[:100]))
    elif kind == "store":
        data = lch.extract(model, data, SPAN, tmp_path / "store", activations=True, progress=False)
    options = SMALL | {"training_tokens": 64 * 100, "activations": True} | options
    lch.train_sae(model, data, SPAN, out=tmp_path / "whole", **options)
    for after in (1, 5, 6, 75):
        killed(monkeypatch, after, model, data, SPAN, out=tmp_path / "parts", **options)
    lch.train_sae(model, data, SPAN, out=tmp_path / "parts", **options)
    for file in ("sae_weights.safetensors", "activations/sae_weights.safetensors"):
        whole, parts = (safetensors.torch.load_file(tmp_path / run / file) for run in ("whole", "parts"))
        assert all(torch.equal(whole[name], parts[name]) for name in whole)


@pytest.mark.parametrize("is_finished", [False, True])
def test_another_run_is_not_overwritten(is_finished, tmp_path, monkeypatch):
    model, options = zoo.load("lens"), SMALL | {"training_tokens": 640, "out": tmp_path}
    if is_finished:
        first = lch.train_sae(model, FEW_TEXTS, SPAN, **options)
        assert torch.equal(lch.train_sae(model, FEW_TEXTS, SPAN, **options).W_dec, first.W_dec)
    else:
        killed(monkeypatch, 3, model, FEW_TEXTS, SPAN, **options)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(lch.DataError, match="k = 8, not 4"):
        lch.train_sae(model, FEW_TEXTS, SPAN, **options | {"k": 4})
    with pytest.raises(lch.DataError, match="other data"):
        lch.train_sae(model, FEW_TEXTS[1:], SPAN, **options)
    with (
        model.hooks([("blocks.0.hook_resid_post", lambda x, hook: -x)]),
        pytest.raises(lch.CentroidError, match="hooks"),
    ):
        lch.train_sae(model, FEW_TEXTS, SPAN, **options)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    assert lch.train_sae(model, FEW_TEXTS, SPAN, overwrite=True, **options | {"k": 4}).cfg.k == 4


def test_a_row_that_is_not_finite_is_named(tmp_path):
    pixels, model = zoo.noise(40, 3, 8, 8), zoo.shared("module", "dinov2")
    pixels[17, 0, 0, 0] = torch.nan
    with pytest.raises(lch.DataError, match="example 17 .* not finite"):
        lch.train_sae(model, pixels, SPAN, held_out=0, **SMALL)
    shutil.copytree(FIXTURES / "store-1", tmp_path, dirs_exist_ok=True)  # It has no checksums to refuse it sooner.
    row, shard = lch.CentroidStore(FIXTURES / "store-1", SPAN)[9], tmp_path / "shard-000000000000.safetensors"
    shard.write_bytes(shard.read_bytes().replace(row.numpy().tobytes(), b"\xff" * row.nbytes))
    with pytest.raises(lch.DataError, match="Row 9 .* example 1"):
        lch.train_sae(None, tmp_path, SPAN, held_out=0, **SMALL)


def test_the_seed_alone_decides_and_the_global_generator_is_left_alone():
    options, model = SMALL | {"training_tokens": 640}, zoo.shared("lens")
    state = torch.get_rng_state()
    first = lch.train_sae(model, FEW_TEXTS, SPAN, **options)
    assert torch.equal(torch.get_rng_state(), state)
    torch.rand(3)
    with torch.inference_mode():
        assert torch.equal(lch.train_sae(model, FEW_TEXTS, SPAN, **options).W_dec, first.W_dec)
    assert not torch.equal(lch.train_sae(model, FEW_TEXTS, SPAN, seed=1, **options).W_dec, first.W_dec)
    assert all(weight.grad is None for weight in model.parameters())


def test_the_decoder_bias_starts_at_the_mean():
    tokens = zoo.tokens(30, 8)
    sae = lch.train_sae(zoo.shared("module"), tokens, SPAN, held_out=0, **SMALL | {"lr": 1e-12, "training_tokens": 640})
    assert_close(sae.b_dec, true_rows("gpt2", tokens)[:, 1:].mean(dim=(0, 1)))


def test_wandb(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    logged = []
    monkeypatch.setattr(sae_lens.SAETrainer, "build_train_step_log_dict", lambda *_: logged.append(wandb.run) or {})
    lch.train_sae(zoo.shared("lens"), FEW_TEXTS, SPAN, **SMALL | {"training_tokens": 1280})
    assert not logged
    lch.train_sae(zoo.shared("lens"), FEW_TEXTS, SPAN, wandb_project="p", **SMALL | {"training_tokens": 1280})
    assert len(logged) == 2
    assert None not in logged


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 100}, "more than the 64"),
        ({"architecture": "standard"}, "has no k"),
        ({"architecture": "abacus"}, "topk"),
        ({"sae_options": {"d_in": 3}}, "can't set"),
        ({"activations": True}, "out="),
        ({"held_out": 1}, "held_out"),
        ({"data": TEXTS[:1]}, "held_out=0"),
        ({"data": iter(TEXTS)}, "iterator"),
        ({"span": None}, "one Span"),
        ({"span": Span("blocks.1.mlp.hook_post", "blocks.1.hook_mlp_out")}, "all the same"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(lch.CentroidError, match=message):
        lch.train_sae(zoo.shared("lens"), **{"data": FEW_TEXTS, "span": SPAN} | SMALL | options)


def test_a_store_must_be_of_the_model_and_the_options(tmp_path):
    store = lch.extract(zoo.shared("lens"), TEXTS[:8], SPAN, tmp_path, progress=False)
    with pytest.raises(lch.DataError, match="other weights"):
        lch.train_sae(zoo.shared("lens", "llama"), store, SPAN, **SMALL)
    with pytest.raises(lch.CentroidError, match="tokens = 'all'"):
        lch.train_sae(None, store, tokens="last", **SMALL)
    with pytest.raises(lch.DataError, match="is a store"):
        lch.train_sae(None, store, out=tmp_path, **SMALL)
    with pytest.raises(lch.SpanError, match="holds"):
        lch.train_sae(None, store, Span.mlp(0), **SMALL)


def test_the_command(tmp_path, capsys):
    folder, options = (
        corpus.image_folder(tmp_path / "images"),
        "--span mlp:-1 --k 4 --training-tokens 640 --activations",
    )
    words = [
        zoo.checkpoint("dinov2"),
        folder,
        "--out",
        tmp_path / "sae",
        "--html",
        tmp_path / "a.html",
        *options.split(),
    ]
    assert main(["train-sae", *map(str, words)]) == 0
    assert "explained variance of the output" in capsys.readouterr().err
    assert sae_lens.SAE.load_from_disk(tmp_path / "sae" / "activations").cfg.k == 4
    assert "data:image/jpeg" in (tmp_path / "a.html").read_text("utf-8")


def test_the_first_formats_still_open(tmp_path):
    """A checkpoint from half-way through a run on the kept store, and the SAE that the run ended with."""
    shutil.copy(FIXTURES / "sae-1" / "halfway.safetensors", tmp_path / "checkpoint.safetensors")
    store, kept = lch.CentroidStore(FIXTURES / "store-1"), sae_lens.SAE.load_from_disk(FIXTURES / "sae-1")
    resumed = lch.train_sae(None, store, store.spans[0], d_sae=8, k=2, training_tokens=640, held_out=0, out=tmp_path)
    assert_close(lch.sae.encode(resumed, None, store).dense(), lch.sae.encode(kept, None, store).dense(), torch.float32)
