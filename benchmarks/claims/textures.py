"""The paper's Figure 2: ResNet-50's centroids of scikit-image's brick, grass and gravel, under PCA."""

import numpy as np
import pandas as pd
import torch
from PIL import Image
from sklearn.model_selection import cross_val_score
from sklearn.neighbors import KNeighborsClassifier

import lch_lens as lch
from benchmarks.common.measure import model_of, show
from benchmarks.common.pictures import add_pictures, save_picture, side_by_side
from lch_lens import Span, geometry
from lch_lens.data.batching import Batches, Preprocessor
from lch_lens.models import anatomy_of

SPANS = {
    "whole network": Span(),
    "last stage": Span("resnet.encoder.stages.3", "resnet.pooler"),
    "last block": Span("resnet.encoder.stages.3.layers.2", "resnet.pooler"),
}


def add_arguments(parser):
    parser.add_argument("--model", default="microsoft/resnet-50")
    parser.add_argument("--crops", type=int, default=36, help="of each texture, without overlap")
    add_pictures(parser)


def run(args):
    from skimage import data

    model, side = model_of(args), round(args.crops**0.5)
    corners = [(512 // side * i, 512 // side * j) for i in range(side) for j in range(side)]
    names = np.repeat(["brick", "grass", "gravel"], len(corners))
    crops = [
        Image.fromarray(getattr(data, name)()).crop((x, y, x + 512 // side, y + 512 // side))
        for name in dict.fromkeys(names)
        for x, y in corners
    ]
    parts = []
    for batch in Batches(Preprocessor(anatomy_of(model)), crops, 6):
        with torch.no_grad():
            _, cache, centroids = lch.run_with_centroid_cache(
                model, batch.input, SPANS.values(), names_filter="resnet.pooler"
            )
        parts.append([*centroids.values(), cache["resnet.pooler"]])
    table, panels = {}, {}
    for title, rows in zip([*SPANS, "activations"], map(torch.cat, zip(*parts, strict=True)), strict=True):
        view = geometry.embed(rows)
        panels[title] = lch.plots.cloud(view, names)
        table[title] = {
            "variance in the plane": geometry.flatness(rows, 2),
            "texture accuracy there": cross_val_score(KNeighborsClassifier(), view, names).mean(),
            "flatness of a texture there": np.mean([geometry.flatness(view[names == name]) for name in set(names)]),
        }
    show(f"{len(crops)} crops", pd.DataFrame(table).T)
    if args.pictures:
        save_picture(side_by_side(panels), args.pictures / "textures.png", width=1200, height=330)
