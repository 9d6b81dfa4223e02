"""Rows from a span that crosses attention: the warning, and `end_pos="own"` from end to end."""

import warnings

import pytest
import torch
import transformers

import lch_lens as lch
from lch_lens import Span
from lch_lens.cli import main
from tests import oracle, zoo
from tests.settings import assert_close

SPAN = Span.blocks(0, 1)
SMALL = {"d_sae": 8, "k": 2, "training_tokens": 64, "progress": False}
TEXTS = [(text, index % 2) for index, text in enumerate(zoo.PROMPTS * 4)]


def through_saelens(model, span, _, **options):
    wrapped = lch.CentroidModel(model, span, **options)
    for _ in range(2):
        wrapped.run_with_cache(zoo.placed(zoo.tokens()), names_filter=[wrapped.hook_name])


MAKERS = {
    "extract": lambda model, span, out, **options: lch.extract(model, TEXTS, span, out, batch_size=2, **options),
    "train_sae": lambda model, span, _, **options: lch.train_sae(model, TEXTS, span, **SMALL, **options),
    "probes": lambda model, span, _, **options: lch.probes.compare(
        model, TEXTS, TEXTS, spans=[span], tokens="all", **options
    ),
    "SAELens": through_saelens,
}


@pytest.mark.parametrize("maker", MAKERS)
@pytest.mark.parametrize(
    ("span", "options", "count"),
    [
        (SPAN, {}, 1),
        (Span("blocks.0.hook_resid_pre", "blocks.0.mlp.hook_post"), {}, 1),
        (Span("blocks.0.hook_resid_mid", "blocks.0.hook_resid_post"), {}, 0),
        (Span.mlp(0), {}, 0),
        (SPAN, {"end_pos": "own"}, 0),
    ],
)
def test_a_leak_from_later_tokens_is_pointed_out_once(maker, span, options, count, tmp_path):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        MAKERS[maker](zoo.shared("lens"), span, tmp_path / "out", **options)
    assert sum("--end-pos own" in str(warning.message) for warning in caught) == count


def test_stores_and_saes_hold_own_centroids_and_say_so(tmp_path):
    model = zoo.shared("lens", "gpt2", torch.float32)
    rows = [
        oracle.own(
            oracle.model("gpt2"),
            model.to_tokens(text).cpu(),
            *oracle.paths("gpt2", "blocks", 0, 1),
        )[0]
        for text in zoo.PROMPTS
    ]
    (tmp_path / "a.txt").write_text("\n".join(zoo.PROMPTS))
    words = [
        zoo.checkpoint("gpt2"),
        str(tmp_path / "a.txt"),
        "--span",
        "blocks:0-1",
        "--end-pos",
        "own",
        "--prepend-bos",
    ]
    assert main(["extract", *words, "--out", str(tmp_path / "store")]) == 0
    store = lch.CentroidStore(tmp_path / "store")
    assert store.metadata["settings"]["end_pos"] == "own"
    assert_close(store.read(), torch.cat(rows), torch.float32)

    sae, wrapped = (
        lch.train_sae(model, TEXTS, SPAN, end_pos="own", **SMALL),
        lch.CentroidModel(model, SPAN, end_pos="own"),
    )
    assert (sae.cfg.metadata.lch_lens["end_pos"], sae.cfg.metadata.hook_name) == ("own", wrapped.hook_name)
    expected = sae.encode(torch.cat([own[1:] for own in rows]).to(sae.W_enc))
    assert_close(lch.sae.encode(sae, model, zoo.PROMPTS).dense(), expected, torch.float32)
    sae.cfg.metadata.lch_lens, sae.cfg.metadata.model_name = (
        None,
        zoo.checkpoint("gpt2"),
    )  # As SAELens's runner leaves it.
    assert_close(lch.sae.encode(sae, model, zoo.PROMPTS).dense(), expected, torch.float32)


def test_windows_are_not_taken_for_examples(tmp_path):
    config = transformers.SwinConfig(image_size=16, patch_size=2, embed_dim=8, depths=[1], num_heads=[2], window_size=4)
    model = zoo.placed(zoo.randomised(transformers.SwinModel(config)))
    with pytest.raises(lch.SpanError, match="windows"):
        lch.extract(model, zoo.noise(2, 3, 16, 16), Span.attn(0), tmp_path)
