"""What a store holds."""

import datasets
import numpy as np
import pytest
import torch
from PIL import Image

import lch_lens as lch
from lch_lens import Span
from lch_lens.cli import main
from tests import oracle, zoo
from tests.settings import assert_close

LABELLED = list(zip(zoo.PROMPTS, ["pet", "wild", "pet"], strict=True))


def truth(name, inputs, span, pick=slice(None)):
    """Return the plain model's centroids and the span's outputs, as rows."""
    pairs = [oracle.trace(oracle.model(name), input, *oracle.paths(name, *span)) for input in inputs]
    centroids = [torch.autograd.grad(end.sum(), start)[0] for start, end in pairs]
    return [torch.cat([tensor[0, pick] for tensor in tensors]) for tensors in (centroids, [end for _, end in pairs])]


@pytest.mark.parametrize(("tokens", "pick"), [("all", slice(None)), ("last", slice(-1, None))])
@pytest.mark.parametrize("host", ["module", "bridge", "hooked"])
def test_texts(tmp_path, host, tokens, pick):
    spans = {Span.mlp(-2): ("mlp", 1), Span.blocks(0, 1): ("blocks", 0, 1)}
    options = {"processor": zoo.tokenizer()} if host == "module" else {}
    store = lch.extract(
        zoo.shared(host), LABELLED, list(spans), tmp_path, tokens=tokens, activations=True, batch_size=2, **options
    )
    inputs = [torch.tensor([[0] * (host != "module") + zoo.tokenizer().encode(text)]) for text in zoo.PROMPTS]
    for span, points in spans.items():
        centroids, activations = truth("gpt2", inputs, points, pick)
        assert_close(store.read(span=span), centroids)
        assert_close(store.read(span=span, activations=True), activations)
    rows = [(i, p, int(input[0, p])) for i, input in enumerate(inputs) for p in range(input.shape[1])[pick]]
    assert list(zip(store.examples.tolist(), store.positions.tolist(), store.token_ids.tolist(), strict=True)) == rows
    assert [store.classes[label] for label in store.labels] == [LABELLED[example][1] for example, _, _ in rows]


@pytest.fixture
def photos(tmp_path):
    images = np.random.default_rng(0).integers(256, size=(3, 8, 8, 3), dtype=np.uint8)
    for image, name in zip(images, ["cat/a.png", "cat/b.png", "dog/a.png"], strict=True):
        (tmp_path / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(tmp_path / "photos" / name)
    return tmp_path / "photos", (torch.tensor(images).permute(0, 3, 1, 2) / 127.5 - 1).split(1)


@pytest.mark.parametrize(("tokens", "pick"), [("all", slice(None)), ("cls", slice(1)), ("patches", slice(1, None))])
@pytest.mark.parametrize("name", ["vit", "dinov2"])
def test_an_image_folder_from_the_command_line(tmp_path, photos, name, tokens, pick, capsys):
    words = [
        "extract",
        zoo.checkpoint(name),
        photos[0],
        "--span",
        "mlp:-1",
        "--out",
        tmp_path / "s",
        "--tokens",
        tokens,
    ]
    assert main(list(map(str, words))) == 0
    assert "examples/s" in capsys.readouterr().err
    store = lch.CentroidStore(tmp_path / "s")
    assert_close(store.read(), truth(name, photos[1], ("mlp", 2), pick)[0], torch.float32)
    assert (store.classes, store.files) == (["cat", "dog"], ["cat/a.png", "cat/b.png", "dog/a.png"])
    assert store.labels.tolist() == [label for label in (0, 0, 1) for _ in range(5)[pick]]
    assert store.metadata["model"]["name"] == zoo.checkpoint(name)


def test_an_image_dataset_and_a_span_from_the_pixels(tmp_path, photos):
    files = sorted(map(str, photos[0].glob("*/*")))
    dataset = datasets.Dataset.from_dict({"image": files}).cast_column("image", datasets.Image())
    store = lch.extract(zoo.shared("lens", "vit"), dataset.to_iterable_dataset(), Span(), tmp_path / "s")
    assert_close(store.read(), oracle.gradient(oracle.model("vit"), torch.cat(photos[1]), "", "").flatten(1))
    assert store.labels is None


def test_prismas_vit_with_a_transform(tmp_path, photos):
    def transform(image):
        return torch.tensor(np.asarray(image)).permute(2, 0, 1) / 127.5 - 1

    store = lch.extract(zoo.load("prisma"), photos[0], Span.mlp(1), tmp_path / "s", tokens="cls", processor=transform)
    plain = zoo.hooked_vit(torch.float64).cpu()
    assert_close(store.read(), oracle.gradient(plain, torch.cat(photos[1]), "blocks.1.mlp", "blocks.1.mlp")[:, 0])


def test_a_readout_a_narrower_dtype_and_cut_texts(tmp_path):
    v, model = zoo.noise(zoo.D_MODEL), zoo.shared("lens")
    store = lch.extract(model, zoo.PROMPTS, Span.mlp(1), tmp_path, readout=v, store_dtype=torch.bfloat16, max_tokens=3)
    tokens = model.to_tokens(zoo.PROMPTS)[:, :3]
    expected = oracle.gradient(
        oracle.model("gpt2"), tokens, *oracle.paths("gpt2", "mlp", 1), lambda end: (end * v).sum()
    )
    assert_close(store.read(), expected.flatten(end_dim=1), torch.bfloat16)
    assert (store.read().dtype, store.metadata["settings"]["readout"]) == (torch.bfloat16, v.tolist())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tokens": "cls"}, "doesn't suit"),
        ({"tokens": "patches"}, "doesn't suit"),
        ({"spans": Span("blocks.1.attn.hook_pattern")}, "batch, pos"),
        ({"spans": Span(end="blocks.1.attn.hook_attn_scores"), "activations": True}, "no matching activations"),
        ({"data": iter(zoo.PROMPTS)}, "iterator"),
        ({"data": [Image.new("RGB", (8, 8))]}, "no image processor"),
        ({"readout": torch.ones(2, 16)}, "one vector"),
        ({"readout": torch.full((16,), 1e6), "store_dtype": "float16"}, "example 0 .* finite"),
    ],
)
def test_a_mistake_is_met_before_anything_is_written(tmp_path, options, message):
    arguments = {"data": zoo.PROMPTS, "spans": Span.mlp(0), "out": tmp_path / "s"} | options
    with pytest.raises(lch.CentroidError, match=message):
        lch.extract(zoo.shared("lens", "gpt2", torch.float32), **arguments)
    assert not (tmp_path / "s").exists()


def test_the_example_that_is_not_finite_is_named(tmp_path):
    x = zoo.noise(9, 6)
    x[6, 2] = torch.nan
    with pytest.raises(lch.DataError, match="example 6 of"):
        lch.extract(zoo.placed(zoo.relu_net()), x, Span.mlp(0), tmp_path)


@pytest.mark.parametrize(("span", "end_pos"), [(Span.mlp(1), -1), (Span.blocks(0, 1), 1)])
def test_rows_that_end_pos_leaves_zero_are_refused(span, end_pos, tmp_path):
    with pytest.raises(lch.SpanError, match="would be zero"):
        lch.extract(zoo.shared("lens"), zoo.PROMPTS, span, tmp_path, end_pos=end_pos)
    assert len(lch.extract(zoo.shared("lens"), zoo.PROMPTS, span, tmp_path, end_pos=-1, tokens="last")) == 3
