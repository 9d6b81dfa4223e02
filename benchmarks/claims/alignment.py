"""The paper's Figure 14: whether larger language models' centroids align better with DINOv2's."""

import tempfile
from itertools import product
from pathlib import Path

import pandas as pd
import torch

import lch_lens as lch
from benchmarks.common.measure import model_of, show

SIZES = ["distilgpt2", "gpt2", "openai-community/gpt2-medium", "openai-community/gpt2-large"]


def add_arguments(parser):
    parser.add_argument("folder", type=Path, help="of photos named as n01440764_great_white_shark.JPEG")
    parser.add_argument("--models", nargs="+", default=SIZES)
    parser.add_argument("--vision", default="facebook/dinov2-small")


def every_mlp(model, data, tokens, n_layers):
    with tempfile.TemporaryDirectory() as folder:
        spans = [lch.Span.mlp(layer) for layer in range(n_layers)]
        store = lch.extract(model, data, spans, folder, tokens=tokens, activations=True, progress=False)
        return {
            kind: [store.read(span=span, activations=kind == "activations") for span in spans]
            for kind in ("centroids", "activations")
        }


def run(args):
    photos, vision = [example.value for example in lch.open_data(args.folder).read()], model_of(args, args.vision)
    captions = [f"A photo of a {photo.stem.partition('_')[2].replace('_', ' ')}." for photo in photos]
    seen, table = every_mlp(vision, photos, "cls", vision.config.num_hidden_layers), {}
    shuffle = torch.randperm(len(photos), generator=torch.Generator().manual_seed(0))
    for name in args.models:
        model = model_of(args, name)
        read = every_mlp(model, captions, "last", model.cfg.n_layers)
        # The best of more pairs of layers is higher by chance alone, which pairing photos at random shows.
        table[name] = {
            kind + suffix: max(lch.geometry.alignment(a, b[order]) for a, b in product(seen[kind], read[kind]))
            for kind in seen
            for suffix, order in (("", slice(None)), (", shuffled", shuffle))
        }
    show(f"The best pair of layers, by 10 mutual neighbours among {len(photos)} photos", pd.DataFrame(table).T)
