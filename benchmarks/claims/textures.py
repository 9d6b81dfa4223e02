"""The paper's Figure 2: ResNet-50's centroids of scikit-image's brick, grass and gravel, under PCA."""

from itertools import product

import numpy as np
import pandas as pd
import torch
from PIL import Image
from sklearn.model_selection import cross_val_score
from sklearn.neighbors import KNeighborsClassifier

import lch_lens as lch
from benchmarks.common.measure import model_of, show
from benchmarks.common.pictures import add_pictures_argument, save_picture, side_by_side
from lch_lens import Span, geometry
from lch_lens.data.batching import Batches, Preprocessor
from lch_lens.models import anatomy_of

TEXTURES = ["brick", "grass", "gravel"]
TEXTURE_PIXELS = 512
SPANS = {
    "whole network": Span(),
    "last stage": Span("resnet.encoder.stages.3", "resnet.pooler"),
    "last block": Span("resnet.encoder.stages.3.layers.2", "resnet.pooler"),
}


def add_arguments(parser):
    parser.add_argument("--model", default="microsoft/resnet-50")
    parser.add_argument("--crops", type=int, default=36, help="of each texture, without overlap")
    add_pictures_argument(parser)


def crop_textures(per_side):
    """Cut each texture into a square grid. Return the crops, and the name of each crop's texture."""
    from skimage import data

    size = TEXTURE_PIXELS // per_side
    crops = []
    for name in TEXTURES:
        texture = Image.fromarray(getattr(data, name)())
        for x, y in product(range(0, per_side * size, size), repeat=2):
            crops.append(texture.crop((x, y, x + size, y + size)))
    return crops, np.repeat(TEXTURES, per_side**2)


def run(args):
    """Print how well the first two principal axes separate the textures, for each span and for activations."""
    model = model_of(args)
    crops, names = crop_textures(round(args.crops**0.5))
    batches_by_title = {title: [] for title in [*SPANS, "activations"]}
    for batch in Batches(Preprocessor(anatomy_of(model)), crops, 6):
        with torch.no_grad():
            _, cache, centroids = lch.run_with_centroid_cache(
                model, batch.input, SPANS.values(), names_filter="resnet.pooler"
            )
        for title, span_centroids in zip(SPANS, centroids.values(), strict=True):
            batches_by_title[title].append(span_centroids)
        batches_by_title["activations"].append(cache["resnet.pooler"])
    table = {}
    panels = {}
    for title, batches in batches_by_title.items():
        rows = torch.cat(batches)
        view = geometry.embed(rows)
        panels[title] = lch.plots.cloud(view, names)
        table[title] = {
            "variance in the plane": geometry.flatness(rows, 2),
            "texture accuracy there": cross_val_score(KNeighborsClassifier(), view, names).mean(),
            "flatness of a texture there": np.mean([geometry.flatness(view[names == name]) for name in TEXTURES]),
        }
    show(f"{len(crops)} crops", pd.DataFrame(table).T)
    if args.pictures:
        save_picture(side_by_side(panels), args.pictures / "textures.png", width=1200, height=330)
