"""The paper's Figure 14: whether larger language models' centroids align better with DINOv2's."""

import tempfile
from itertools import product
from pathlib import Path

import pandas as pd
import torch

import lch_lens as lch
from benchmarks.common.measure import model_of, show

LANGUAGE_MODELS = ["distilgpt2", "gpt2", "openai-community/gpt2-medium", "openai-community/gpt2-large"]


def add_arguments(parser):
    parser.add_argument("folder", type=Path, help="of photos named as n01440764_great_white_shark.JPEG")
    parser.add_argument("--models", nargs="+", default=LANGUAGE_MODELS)
    parser.add_argument("--vision", default="facebook/dinov2-small")


def read_every_mlp(model, data, tokens, n_layers):
    """Return the centroids and the activations of one token of each example, as a list of tensors by layer."""
    spans = [lch.Span.mlp(layer) for layer in range(n_layers)]
    with tempfile.TemporaryDirectory() as folder:
        store = lch.extract(model, data, spans, folder, tokens=tokens, activations=True, progress=False)
        return {
            "centroids": [store.read(span=span) for span in spans],
            "activations": [store.read(span=span, activations=True) for span in spans],
        }


def best_alignment(image_layers, text_layers):
    """Return the highest alignment between any layer of the vision model and any of the language model."""
    return max(lch.geometry.alignment(images, texts) for images, texts in product(image_layers, text_layers))


def run(args):
    """Print how well each language model's features of captions align with the vision model's of the photos."""
    photos = [example.value for example in lch.open_data(args.folder).read()]
    captions = [f"A photo of a {photo.stem.partition('_')[2].replace('_', ' ')}." for photo in photos]
    vision = model_of(args, args.vision)
    image_features = read_every_mlp(vision, photos, "cls", vision.config.num_hidden_layers)
    shuffle = torch.randperm(len(photos), generator=torch.Generator().manual_seed(0))
    table = {}
    for name in args.models:
        model = model_of(args, name)
        row = {}
        for kind, text_layers in read_every_mlp(model, captions, "last", model.cfg.n_layers).items():
            row[kind] = best_alignment(image_features[kind], text_layers)
            # The best of more pairs of layers is higher by chance alone. Shuffled captions show by how much.
            row[f"{kind}, shuffled"] = best_alignment(image_features[kind], [rows[shuffle] for rows in text_layers])
        table[name] = row
    show(f"The best pair of layers, by 10 mutual neighbours among {len(photos)} photos", pd.DataFrame(table).T)
