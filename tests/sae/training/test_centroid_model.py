"""SAELens's own runners, fed with centroids."""

import math

import datasets
import pytest
import sae_lens
import torch
import wandb

import lch_lens as lch
from lch_lens import Span
from tests import oracle, zoo
from tests.sae import corpus
from tests.settings import DEVICE, assert_close

pytestmark = [
    pytest.mark.usefixtures("signal_handlers"),
    pytest.mark.filterwarnings("ignore:.*(Dataset is not|training dataset|samples in the training)"),
]
SPAN, SIZES = Span.mlp(1), {"d_in": zoo.D_MODEL, "d_sae": 64}
HELD_OUT = zoo.tokens(32, 8, seed=5)


def common(folder, **options):
    sizes = {"context_size": 8, "training_tokens": 64 * 100, "train_batch_size_tokens": 64, "n_eval_batches": 1}
    names = {"model_name": "tiny", "dataset_path": "words", "output_path": str(folder), "checkpoint_path": str(folder)}
    quiet = sae_lens.LoggingConfig(log_to_wandb=False)
    return sizes | names | {"lr": 1e-2, "device": str(DEVICE), "logger": quiet, "is_dataset_tokenized": False} | options


def words():
    return datasets.Dataset.from_dict({"text": corpus.texts()})


def train(model, folder, sae=None, hook_name=None, **options):
    sae = sae or sae_lens.TopKTrainingSAEConfig(**SIZES, k=8)
    config = sae_lens.LanguageModelSAERunnerConfig(
        sae=sae, hook_name=hook_name or model.hook_name, **common(folder, **options)
    )
    return sae_lens.LanguageModelSAETrainingRunner(config, words(), model).run()


def explained(sae, tokens=HELD_OUT):
    rows = oracle.gradient(oracle.model("gpt2"), tokens, *oracle.paths("gpt2", "mlp", 1)).flatten(0, 1).float()
    return float(1 - (sae(rows).detach() - rows).square().sum() / (rows - rows.mean(0)).square().sum())


@pytest.mark.parametrize("host", ["bridge", "module", "processed bridge", "processed hooked"])
def test_the_runner_trains_an_sae_that_beats_the_mean(host, tmp_path):
    model = zoo.shared(host)
    train(lch.CentroidModel(model, SPAN, processor=zoo.tokenizer() if host == "module" else None), tmp_path)
    sae = sae_lens.SAE.load_from_disk(tmp_path)
    assert sae.cfg.metadata.hook_name == "blocks.1.mlp.hook_centroid"
    assert explained(sae) > 0.5


@pytest.mark.parametrize("span", [SPAN, Span.blocks(0, 2), Span("blocks.0.hook_resid_pre", "blocks.2.hook_resid_post")])
def test_saelens_gets_the_true_centroids(span):
    """Its rows end in separators that aren't padding, and its `stop_at_layer` is the span's first layer."""
    tokens, model = (
        zoo.tokens().index_fill(1, torch.tensor([0, 3, 4]), 0),
        lch.CentroidModel(zoo.shared("lens"), span),
    )
    expected = oracle.gradient(
        oracle.model("gpt2"), tokens, *oracle.paths("gpt2", *(("mlp", 1) if span == SPAN else ("blocks", 0, 2)))
    )
    stop = sae_lens.util.extract_stop_at_layer_from_tlens_hook_name(span.name)
    for names in ([span.name], [span.name, "blocks.0.hook_resid_post"]):
        _, cache = model.run_with_cache(zoo.placed(tokens), names_filter=names, stop_at_layer=stop, prepend_bos=False)
        assert list(cache) == names
        assert_close(cache[span.name], expected)


@pytest.mark.parametrize("kind", ["Standard", "Gated", "JumpReLU", "BatchTopK"])
def test_any_architecture(kind, tmp_path):
    options = {"k": 8} if kind == "BatchTopK" else {}
    if kind in ("Standard", "Gated"):
        options["l1_coefficient"] = 0.01
    config = getattr(sae_lens, f"{kind}TrainingSAEConfig")(**SIZES, **options)
    train(lch.CentroidModel(zoo.shared("lens"), SPAN), tmp_path, config, compile_llm=kind == "Gated")
    assert explained(sae_lens.SAE.load_from_disk(tmp_path)) > 0


def test_checkpoints_resume(tmp_path):
    model = lch.CentroidModel(zoo.shared("lens"), SPAN)
    train(model, tmp_path, n_checkpoints=1)
    (checkpoint,) = tmp_path.glob("*/*/trainer_state.pt")
    train(model, tmp_path / "again", resume_from_checkpoint=str(checkpoint.parent))
    assert explained(sae_lens.SAE.load_from_disk(tmp_path / "again")) > 0.5


@pytest.mark.parametrize(("host", "hook"), [("bridge", "blocks.1.mlp.hook_out"), ("module", "transformer.h.1.mlp")])
def test_the_multi_runner_with_wandb(host, hook, tmp_path, monkeypatch):
    """Splicing is meaningful for the activation SAE alone."""
    logged = {}
    monkeypatch.setattr(wandb, "init", lambda **_: None)
    monkeypatch.setattr(wandb, "log", lambda values, **_: logged.update(values))
    model = lch.CentroidModel(zoo.shared(host), [SPAN, Span.blocks(0, 1)], processor=zoo.tokenizer())
    names = dict(zip(["mlp", "blocks", "plain"], [*model.hook_names, hook], strict=True))
    logger = sae_lens.LoggingConfig(eval_every_n_wandb_logs=9)
    options = common(None, logger=logger, output_path=None, checkpoint_path=None)
    del options["is_dataset_tokenized"]
    configs = {name: sae_lens.TopKTrainingSAEConfig(**SIZES, k=8) for name in names}
    config = sae_lens.MultiSAETrainingRunnerConfig(saes=configs, hook_names=names, **options)
    with pytest.warns(UserWarning, match="logged as NaN"):
        saes = sae_lens.MultiSAETrainingRunner(config, words(), model).run()
    for name in names:
        assert logged[f"{name}/reconstruction_quality"]["explained_variance"] > 0.3
        losses = logged[f"{name}/model_performance_preservation"]
        assert losses["ce_loss_without_sae"] > 0
        assert math.isnan(losses["ce_loss_with_sae"]) == (name != "plain")
        saes[name].cfg.metadata.model_name = "GPT2LMHeadModel" if host == "module" else "tiny"
        assert lch.sae.encode(saes[name], model.model, zoo.placed(HELD_OUT)).explained_variance > 0.3


@pytest.mark.parametrize("name", ["blocks.1.hook_mlp_out", "blocks.2.mlp.hook_centroid"])
def test_another_hook_name_is_refused_at_the_start(name, tmp_path):
    model = lch.CentroidModel(zoo.shared("lens"), SPAN)
    for _ in ("when new", "and after a run on centroids"):
        with pytest.raises(lch.SpanError, match="blocks.1.mlp.hook_centroid"):
            train(model, tmp_path, hook_name=name)
        train(model, tmp_path, training_tokens=128)


def test_what_processed_weights_lost_is_refused_at_once():
    with pytest.raises(lch.ProcessedWeightsError):
        lch.CentroidModel(zoo.shared("processed bridge"), Span.attn(1))


def test_a_readout_is_named_and_stamped(tmp_path):
    model, readout = zoo.shared("lens"), zoo.noise(zoo.D_MODEL)
    centroids = lch.CentroidModel(model, SPAN, readout=readout)
    assert centroids.hook_name != SPAN.name
    unstamped = train(centroids, tmp_path, training_tokens=640)
    with pytest.raises(lch.CentroidError, match="stamp"):
        lch.sae.encode(unstamped, model, "a cat")
    train(centroids, tmp_path, centroids.stamp(sae_lens.TopKTrainingSAEConfig(**SIZES, k=64)), training_tokens=640)
    sae, points = sae_lens.SAE.load_from_disk(tmp_path), oracle.paths("gpt2", "mlp", 1)
    rows = oracle.gradient(oracle.model("gpt2"), HELD_OUT, *points, lambda end: (end * readout).sum()).flatten(0, 1)
    assert_close(lch.sae.encode(sae, model, zoo.placed(HELD_OUT)).dense(), sae.encode(rows.float()))


def test_an_unstamped_sae_knows_its_model_by_name(tmp_path):
    model = zoo.shared("lens")
    sae = train(lch.CentroidModel(model, SPAN), tmp_path, training_tokens=640, model_name="someone/other")
    with pytest.raises(lch.CentroidError, match="someone/other"):
        lch.sae.encode(sae, model, "a cat")
