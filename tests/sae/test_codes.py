import copy
from functools import cache

import numpy as np
import pytest
import sae_lens
import torch
from scipy import sparse
from scipy.spatial.distance import cdist

import lch_lens as lch
from lch_lens import Span
from lch_lens.plots.markup import highlighted
from lch_lens.sae import code_collector
from lch_lens.sae import codes as codes_module
from tests import oracle, zoo
from tests.browser import opened
from tests.sae import corpus
from tests.sae.dictionaries import random_sae
from tests.settings import assert_close

SPAN, TEXTS = Span.mlp(1), corpus.texts(60)
SMALL = {"d_sae": 48, "k": 4, "training_tokens": 64 * 60, "lr": 1e-2, "progress": False}


def model(host="lens", name="gpt2"):
    return zoo.shared(host, name, torch.float32)


@cache
def trained():
    return lch.train_sae(model(), TEXTS, SPAN, **SMALL)


@cache
def truth():
    """The rows of the texts, by autograd, and SAELens's codes for them."""
    points = oracle.paths("gpt2", "mlp", 1)
    rows = [oracle.gradient(oracle.model("gpt2"), model().to_tokens(text), *points)[0, 1:] for text in TEXTS]
    stacked = torch.cat(rows).to(trained().W_dec)
    owners = torch.cat([torch.full([len(own)], index) for index, own in enumerate(rows)])
    return stacked, trained().encode(stacked).detach().cpu(), owners


@pytest.mark.parametrize("way", ["bridge", "processed bridge", "hooked", "store"])
def test_encoding_computes_the_right_centroids(way, tmp_path, monkeypatch):
    monkeypatch.setattr(code_collector, "_VALUES_AT_ONCE", 999)
    if way == "store":
        codes = lch.sae.encode(trained(), None, lch.extract(model(), TEXTS, SPAN, tmp_path, progress=False))
    else:
        codes = lch.sae.encode(trained(), model(way), TEXTS)
    rows, expected, owners = truth()
    assert_close(codes.dense(), expected, torch.float32)
    assert torch.equal(codes.examples, owners)
    fired = (expected != 0).double().mean(dim=0)
    assert torch.allclose(codes.frequencies, fired)
    assert codes.report() == pytest.approx(
        {
            "rows": len(rows),
            "explained_variance": float(
                1 - (trained()(rows).detach() - rows).square().mean(0).sum() / rows.var(0, correction=0).sum()
            ),
            "l0": float(fired.sum()),
            "latents": 48,
            "dead": int((fired == 0).sum()),
            "dense": int((fired > 0.1).sum()),
        },
        abs=1e-4,
    )


def test_the_same_checkpoint_in_another_dtype_is_accepted():
    assert lch.sae.encode(trained(), zoo.shared("lens", "gpt2", torch.bfloat16), TEXTS).explained_variance > 0.3


def test_another_model_is_refused(tmp_path):
    zoo.require_lens(3, 4)
    tuned = zoo.load("lens", "gpt2", torch.float32)
    tuned.blocks[0].mlp.out.original_component.weight.data *= 1.2
    for other in (tuned, model(name="neox"), model(name="vit")):
        with pytest.raises(lch.CentroidError, match="doesn't give the same centroids"):
            lch.sae.encode(trained(), other, "a cat")
    store = lch.extract(tuned, TEXTS[:4], SPAN, tmp_path, progress=False)
    for given in (None, tuned):
        with pytest.raises(lch.CentroidError, match="trained on"):
            lch.sae.encode(trained(), given, store)


def test_a_readout_function_must_be_given_again():
    def first(end):
        return end[..., 0].sum(dim=1)

    sae = lch.train_sae(model(), TEXTS, SPAN, readout=first, **SMALL)
    assert lch.sae.encode(sae, model(), TEXTS, readout=first).explained_variance > 0.3
    for wrong in (None, lambda end: end[..., 1].sum(dim=1)):
        with pytest.raises(lch.CentroidError, match="readout"):
            lch.sae.encode(sae, model(), TEXTS, readout=wrong)


def test_a_newer_sae_says_so():
    sae = copy.deepcopy(trained())
    sae.cfg.metadata.lch_lens["version"] += 1
    with pytest.raises(lch.DataError, match="newer"):
        lch.sae.encode(sae, model(), "a cat")


def test_neighbours_pooling_and_top_examples_against_brute_force(monkeypatch):
    monkeypatch.setattr(codes_module, "_VALUES_AT_ONCE", 9999)
    codes, (_, dense, owners) = lch.sae.encode(trained(), model(), TEXTS), truth()
    similarity = 1 - cdist(dense.numpy() != 0, dense.numpy() != 0, "jaccard")
    np.fill_diagonal(similarity, -1)
    table = codes.neighbours(n=3)
    assert table["jaccard"].to_numpy() == pytest.approx(np.sort(similarity)[:, :-4:-1].flatten())
    assert table["jaccard"].to_numpy() == pytest.approx(similarity[table["row"], table["neighbour"]])

    assert_close(codes.pooled().dense(), torch.stack([dense[owners == i].mean(0) for i in range(60)]), torch.float32)
    latent = int(codes.frequencies.argmax())
    highest = torch.stack([dense[owners == i, latent].max() for i in range(60)]).topk(5).values
    assert codes.top(latent, 5)["value"].tolist() == pytest.approx(highest.tolist(), rel=1e-3)


def test_a_line_break_has_a_visible_highlight():
    markup = highlighted(["<a", "\r\n"], [0, 2], 2).markup
    assert '0.00)">&lt;a</span>' in markup
    assert r'0.85)">\r\n</span>' in markup


def test_a_hundred_thousand_rows():
    """An all-pairs matrix of these would take 40 GB."""
    count, random = 100_000, np.random.default_rng(0)
    latents = random.integers(0, 8192, (count, 16))
    latents[-1] = latents[0]
    matrix = sparse.csr_array((np.ones(latents.size, "float32"), (np.arange(count).repeat(16), latents.flatten())))
    rows = torch.arange(count)
    nearest = lch.sae.Codes(matrix, rows, rows, rows, 0.0).neighbours(range(200), n=1)
    assert nearest.iloc[0].tolist() == [0, count - 1, count - 1, 1]


def test_dictionary_similarity():
    other, order = copy.deepcopy(trained()), torch.arange(48).roll(5)
    other.W_dec.data = 3 * other.W_dec.data[order]
    table = lch.sae.dictionary_similarity(trained(), other)
    assert table["nearest"].tolist() == order.argsort().tolist()
    assert table["cosine"].to_numpy() == pytest.approx(1, abs=1e-5)
    assert table["random"].mean() == pytest.approx(0.53, abs=0.05)  # The largest of 48 cosines in 16 dimensions.
    assert sum(lch.plots.similarity_histogram(table).data[0].y) == 48
    with pytest.raises(lch.CentroidError, match="dimensions"):
        lch.sae.dictionary_similarity(other, sae_lens.TopKSAE(sae_lens.TopKSAEConfig(d_in=4, d_sae=8, k=2)))


def test_dictionaries_are_compared_only_within_one_space():
    stream, heads = random_sae(hook="hook_resid_pre"), random_sae(hook="attn.hook_z")
    transcoder = random_sae("transcoder", "mlp.hook_in", layer=2)
    assert len(lch.sae.dictionary_similarity(stream, transcoder)) == stream.cfg.d_sae
    for sae, other, message in [
        (trained(), random_sae(hook="hook_mlp_out"), "to centroids and the other to the residual stream"),
        (random_sae(hook="mlp.hook_centroid"), random_sae(hook="mlp"), "the other to other activations"),
        (heads, stream, "the heads of layer 1"),
        (heads, random_sae(hook="attn.hook_z", layer=2), "the heads of layer 2"),
    ]:
        with pytest.raises(lch.CentroidError, match=message):
            lch.sae.dictionary_similarity(sae, other)


def test_a_probe_on_image_codes_and_their_grids(tmp_path):
    train, test = (corpus.image_folder(tmp_path / name, seed=seed) for seed, name in enumerate(["train", "test"]))
    vit = model(name="vit")
    sae = lch.train_sae(vit, train, SPAN, **SMALL)
    fitted = lch.sae.encode(sae, vit, train)
    held_out = lch.sae.encode(sae, None, lch.extract(vit, test, SPAN, tmp_path / "store", progress=False))
    assert lch.sae.probe_accuracy(fitted, held_out) > 0.9
    swapped = [(path, "red" if path.parent.name == "blue" else "blue") for path in sorted(test.glob("*/*"))]
    assert lch.sae.probe_accuracy(fitted, lch.sae.encode(sae, vit, swapped)) < 0.1
    with pytest.raises(lch.DataError, match="no label"):
        lch.sae.probe_accuracy(fitted, lch.sae.encode(sae, vit, [path for path, _ in swapped]))

    assert lch.plots.nearest_examples(fitted.pooled(), 0, 4).markup.count("blue/") == 5
    latent = int(held_out.frequencies.argmax())
    with pytest.raises(lch.CentroidError, match="data="):
        lch.plots.top_examples(held_out, latent)
    assert lch.plots.top_examples(held_out, latent, 3, data=test).markup.count("<img") == 3


def test_the_page_in_a_browser(tmp_path):
    codes = lch.sae.encode(trained(), model(), ["the<b>=1+1</script> cat"])
    latent = int(codes.dense()[1].argmax())
    lch.plots.write_sae_page(tmp_path / "a.html", codes, [latent])
    with opened(tmp_path / "a.html") as page:
        assert page.locator("#panel p span").all_inner_texts() == ["the", "<b>", "=1+1", "</script>", " cat"]
        assert float(page.locator("#panel p span").nth(1).get_attribute("title")) == pytest.approx(
            float(codes.dense()[1].max()), rel=5e-3
        )
        assert page.locator("b").count() == 0
        page.get_by_role("img", name="How often").wait_for()
        page.evaluate("location.hash = 'latent=<b>'")
        page.get_by_text("This page doesn't list latent <b>.").wait_for()
