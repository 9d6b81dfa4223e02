"""An SAE isn't trained on sinks, and no tool scores or edits a token that the SAE doesn't cover."""

import re
import shutil
from functools import cache

import datasets
import pytest
import sae_lens
import torch
import transformers

import lch_lens as lch
from lch_lens import Span, circuits
from tests import zoo
from tests.circuits.helpers import QUIET
from tests.sae.dictionaries import N_LATENTS, named, random_sae
from tests.sae.training.test_centroid_model import SIZES, common
from tests.settings import DEVICE, FIXTURES, assert_close

pytestmark = QUIET
SPAN, BOS, STOP = Span.mlp(1), 0, 7
SMALL = {"d_sae": 16, "k": 4, "training_tokens": 64 * 40, "lr": 1e-2, "progress": False}
TEXTS = zoo.tokens(80, 8)
PROMPT = torch.tensor([[3, 4, STOP, 5, BOS, 6, 8, 9]])
COVERED = torch.tensor([[False, True, False, True, False, True, True, True]])


@cache
def model_with_sinks():
    """One neuron fires only at the first position and on STOP, and writes a huge vector."""
    model = zoo.load("module", "gpt2", torch.float32)
    body = model.transformer
    norm, mlp = body.h[1].ln_2, body.h[1].mlp
    direction = (torch.arange(zoo.D_MODEL) % 2 * 2 - 1).to(norm.weight) / zoo.D_MODEL**0.5
    with torch.no_grad():
        body.wpe.weight[0] += 200 * direction
        body.wte.weight[STOP] += 200 * direction
        mlp.c_fc.weight[:, 0] = 40 * direction / norm.weight
        mlp.c_fc.bias[0] = -40 * (0.95 * zoo.D_MODEL**0.5 + (direction / norm.weight) @ norm.bias)
        mlp.c_proj.weight[0] *= 100
    return model


@pytest.fixture(scope="module")
def saes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sae")
    lch.train_sae(model_with_sinks(), TEXTS, SPAN, out=folder, activations=True, **SMALL)
    return {"centroids": lch.sae.load(folder, DEVICE), "activations": lch.sae.load(folder / "activations", DEVICE)}


def mlp_outputs(model, run):
    """Return what the MLP adds to the stream in each pass that `run` makes, after any edits."""
    block, before, after = model.transformer.h[1], [], []
    with (
        block.ln_2.register_forward_pre_hook(lambda _, args: before.append(args[0])),
        block.register_forward_hook(lambda *call: after.append(call[2][0] if isinstance(call[2], tuple) else call[2])),
        torch.no_grad(),
    ):
        run()
    return (torch.cat(after, dim=1) - torch.cat(before, dim=1)).cpu()


def changed_tokens(model, edit, tokens):
    """Return which tokens an edit changes, when they come all at once and when they come one by one to a cache."""
    tokens = zoo.placed(tokens)

    def one_by_one():
        past = None
        for column in tokens.split(1, dim=1):
            past = model(column, past_key_values=past, use_cache=True).past_key_values

    found = []
    for run in (lambda: model(tokens), one_by_one):
        plain = mlp_outputs(model, run)
        with edit():
            found.append((mlp_outputs(model, run) != plain).any(dim=-1).tolist())
    return found


def everything_of(sae):
    return circuits.Circuit([("latents", 1, latent) for latent in range(sae.cfg.d_sae)], units=sae)


def test_training_and_its_report_leave_out_the_sinks(saes):
    model, sae, tokens = model_with_sinks(), saes["activations"], zoo.tokens(40, 8, seed=3)
    outputs = mlp_outputs(model, lambda: model(zoo.placed(tokens)))
    is_ordinary = (tokens != STOP) & (tokens != BOS) & (torch.arange(8) > 0)
    rows = outputs[is_ordinary].to(sae.W_dec)
    assert outputs[tokens == STOP].norm(dim=-1).min() > 10 * rows.norm(dim=-1).median()
    explained = float(1 - (sae(rows).detach() - rows).square().sum() / (rows - rows.mean(0)).square().sum())
    assert explained > 0.3
    assert sae.cfg.metadata.lch_lens["held_out"]["explained_variance"] < 0.9
    assert lch.sae.encode(sae, model, zoo.placed(tokens)).explained_variance == pytest.approx(explained, abs=1e-3)


@pytest.mark.parametrize("kind", ["centroids", "activations"])
def test_encoding_and_editing_cover_the_same_tokens(kind, saes):
    model, sae = model_with_sinks(), saes[kind]
    codes = lch.sae.encode(sae, model, zoo.placed(PROMPT), processor=zoo.tokenizer())
    assert codes.positions.tolist() == COVERED.nonzero()[:, 1].tolist()
    shown = codes.top(int(codes.frequencies.argmax()))["text"][0]
    assert re.sub("[«» ]", "", shown) == "".join(zoo.VOCAB[token] for token in PROMPT[0] if token != BOS)
    assert changed_tokens(model, lambda: everything_of(sae).scaled(model, 0), PROMPT) == [COVERED.tolist()] * 2


def test_steering_covers_them_too(saes):
    model = model_with_sinks()
    with lch.sae.steer(saes["centroids"], model, 0, 1.0, best_effort=True) as steering:
        model(zoo.placed(PROMPT))
    assert steering.to_frame()["position"].tolist() == COVERED.nonzero()[:, 1].tolist()


@pytest.mark.parametrize("has_activations", [False, True])
def test_a_store_gives_the_same_coverage(has_activations, saes, tmp_path):
    model = model_with_sinks()
    store = lch.extract(model, TEXTS, SPAN, tmp_path, activations=has_activations, progress=False)
    sae = lch.train_sae(None, store, **SMALL | {"training_tokens": 640})
    assert list(sae.cfg.metadata.lch_lens["sinks"]) == ["activations" if has_activations else "centroids"]
    assert len(lch.sae.encode(sae, None, store)) == ((TEXTS != STOP) & (TEXTS != BOS))[:, 1:].sum()
    if not has_activations:
        lch.sae.fit_decoder(sae, model, zoo.placed(TEXTS))
        with pytest.raises(lch.DataError, match="activations=True"):
            lch.sae.encode(saes["centroids"], None, store)
    assert changed_tokens(model, lambda: everything_of(sae).scaled(model, 0), PROMPT) == [COVERED.tolist()] * 2


@pytest.mark.parametrize(
    ("metadata", "positions"),
    [
        ({"seqpos_slice": (3, -3), "context_size": 8}, [3]),
        ({"seqpos_slice": (1, -3, 2), "context_size": 10}, [1, 3, 5]),
        ({"exclude_special_tokens": [BOS, 5]}, [0, 1, 2, 5, 6, 7]),
        ({"exclude_special_tokens": False}, [0, 1, 2, 3, 5, 6, 7]),  # BOS is left out all the same.
    ],
)
def test_saelens_metadata_is_followed(metadata, positions):
    model = zoo.shared("module", "gpt2", torch.float32)
    sae = named(random_sae("topk", "hook_mlp_out", **{"exclude_special_tokens": [BOS]} | metadata), model)
    assert lch.sae.encode(sae, model, zoo.placed(PROMPT)).positions.tolist() == positions
    assert lch.sae.evaluate(sae, model, zoo.placed(PROMPT)).n_tokens == len(positions)
    error = circuits.Circuit([("error", 1, 0)], units=sae)
    expected = [[position in positions for position in range(8)]]
    assert changed_tokens(model, lambda: error.scaled(model, 0), PROMPT) == [expected] * 2


def test_a_class_token_that_only_the_tokenizer_names_counts_as_bos(tmp_path):
    tokenizer, tokens = zoo.tokenizer(), zoo.placed(torch.tensor([[STOP, 4, 5]]))
    tokenizer.bos_token, tokenizer.cls_token = None, zoo.VOCAB[STOP]
    tokenizer.save_pretrained(tmp_path)
    zoo.plain("bert").save_pretrained(tmp_path)
    model = zoo.placed(transformers.BertForMaskedLM.from_pretrained(tmp_path, bos_token_id=None), torch.float32)
    sae = random_sae("standard", "hook_resid_post")
    sae.cfg.metadata.model_name = str(tmp_path)
    assert lch.sae.encode(sae, model, tokens).positions.tolist() == [1, 2]
    assert lch.sae.encode(sae, model, tokens, tokens="cls").positions.tolist() == [0]
    plain = model(tokens, output_hidden_states=True).hidden_states[2]
    seen = []
    with (
        circuits.Circuit([("error", 1, 0)], units=sae).scaled(model, 0),
        model.bert.encoder.layer[2].register_forward_pre_hook(lambda _, args: seen.append(args[0])),
    ):
        model(tokens)
    assert (seen[0] != plain).any(dim=-1).tolist() == [[False, True, True]]


def test_a_slice_from_each_texts_own_end():
    model = zoo.shared("module", "gpt2", torch.float32)
    sae = named(random_sae("topk", "hook_mlp_out", seqpos_slice=(3, -3)), model)
    assert lch.sae.encode(sae, model, [TEXTS[0].clamp(min=1), TEXTS[1, :7].clamp(min=1)]).positions.tolist() == [
        3,
        4,
        3,
    ]
    with pytest.raises(lch.CentroidError, match="context_size"):
        changed_tokens(model, lambda: everything_of(sae).scaled(model, 0), PROMPT)


@pytest.mark.parametrize(("method", "is_stated"), [("exact", True), ("gradient", True), ("gradient", False)])
def test_effects_leave_special_tokens_alone(method, is_stated):
    model, tokens = zoo.shared("lens", "gpt2", torch.float32), zoo.placed(torch.tensor([[BOS, 4, BOS, 5]]))
    sae = random_sae("standard", "hook_mlp_out", 0, exclude_special_tokens=is_stated)
    task = circuits.Task(tokens, None, 3, 4)
    effects = circuits.effects(model, task, sae, baseline="zero", method=method).to_frame()
    found = effects.query("kind == 'latents'").sort_values("index")["effect"]

    def metric(removed):
        def remove(x, hook):
            return x - (sae.encode(x) * removed * (tokens != BOS)[..., None]) @ sae.W_dec

        logits = model.run_with_hooks(tokens, fwd_hooks=[("blocks.0.hook_mlp_out", remove)])[0, -1]
        return logits[3] - logits[4]

    nothing = sae.W_dec.new_zeros(N_LATENTS).requires_grad_()
    if method == "gradient":
        expected = -torch.autograd.grad(metric(nothing), nothing)[0]
    else:
        expected = torch.stack([metric(nothing) - metric(one) for one in torch.eye(N_LATENTS).to(nothing)])
    assert found.tolist() == pytest.approx(expected.tolist(), abs=2e-4)


def test_an_older_record_still_covers_the_first_token():
    model, sae = zoo.shared("lens"), lch.sae.load(FIXTURES / "output-decoder-1", DEVICE)
    assert lch.sae.encode(sae, model, zoo.placed(PROMPT)).positions.tolist() == [0, 1, 2, 3, 5, 6, 7]


def test_version_3_opens_and_resumes(tmp_path):
    """A checkpoint from half-way through a run, and the SAE that the run ended with."""
    model, kept = model_with_sinks(), lch.sae.load(FIXTURES / "sae-3", DEVICE)
    assert changed_tokens(model, lambda: everything_of(kept).scaled(model, 0), PROMPT) == [COVERED.tolist()] * 2
    shutil.copy(FIXTURES / "sae-3" / "halfway.safetensors", tmp_path / "checkpoint.safetensors")
    resumed = lch.train_sae(model, TEXTS, SPAN, out=tmp_path, **SMALL | {"training_tokens": 640})
    assert_close(resumed.W_dec, kept.W_dec, torch.float32)


@pytest.mark.usefixtures("signal_handlers")
@pytest.mark.filterwarnings("ignore:.*(Dataset is not|training dataset|samples in the training)")
def test_the_runner_leaves_out_the_sinks_that_it_can(tmp_path, monkeypatch):

    model = lch.CentroidModel(model_with_sinks(), SPAN, processor=zoo.tokenizer())
    ordinary = TEXTS.where(TEXTS != STOP, BOS)
    with pytest.warns(UserWarning, match="stamp"):
        _, cache = model.run_with_cache(zoo.placed(ordinary), names_filter=model.hook_names)
    options = common(tmp_path, training_tokens=128, is_dataset_tokenized=True, prepend_bos=False)
    config = sae_lens.LanguageModelSAERunnerConfig(
        sae=sae_lens.TopKTrainingSAEConfig(**SIZES, k=4), hook_name=model.hook_name, **options
    )
    seen, step = [], sae_lens.SAETrainer.step
    monkeypatch.setattr(sae_lens.SAETrainer, "step", lambda self, rows: seen.append(rows) or step(self, rows))
    data = datasets.Dataset.from_dict({"tokens": ordinary.tolist()})
    sae = sae_lens.LanguageModelSAETrainingRunner(model.stamp(config), data, model).run()
    assert torch.cat(seen).norm(dim=-1).max() < cache[model.hook_name][:, 0].norm(dim=-1).min() / 4
    assert lch.sae.encode(sae, model.model, zoo.placed(PROMPT)).positions.tolist() == [1, 2, 3, 5, 6, 7]
    model.stamp(config)
    with pytest.warns(UserWarning, match="doesn't leave them all out"):
        model.run_with_cache(zoo.placed(TEXTS), names_filter=model.hook_names)
