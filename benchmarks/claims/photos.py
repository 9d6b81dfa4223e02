"""The paper's Figure 8 and Appendix H: local centroids of trained and random networks, at two depths."""

from pathlib import Path

import pandas as pd
import torch
from PIL import Image

import lch_lens as lch
from benchmarks.common.measure import model_of, show
from benchmarks.common.pictures import add_pictures_argument, save_picture

HIDDEN_LAYERS = {"microsoft/resnet-50": "resnet.encoder.stages.1", "google/vit-base-patch16-224": "blocks.3.hook_out"}


def add_arguments(parser):
    parser.add_argument("folder", type=Path, help="of photos")
    parser.add_argument("--photos", type=int, default=6, help="how many, evenly spaced")
    parser.add_argument("--n-samples", type=int, default=16)
    add_pictures_argument(parser)


def rank_correlation(first_map, second_map):
    """Return Spearman's correlation between two maps, over their pixels."""
    return pd.Series(first_map.flatten()).corr(pd.Series(second_map.flatten()), method="spearman")


def save_example_maps(args):
    """Draw the maps of a prompt, and of scikit-image's cat, which Stefan van der Walt gave to the public domain."""
    from skimage import data

    name = "microsoft/resnet-50"
    spans = [lch.Span(end=HIDDEN_LAYERS[name]), lch.Span()]
    maps = lch.saliency_maps(model_of(args, name), Image.fromarray(data.chelsea()), spans)
    lch.plots.saliency_picture(maps).save(args.pictures / "saliency.jpg", quality=88)
    prompt = "When Mary and John went to the store, John gave a drink to"
    maps = lch.saliency_maps(model_of(args, "gpt2"), prompt, answer=" Mary", noise=0.02, prepend_bos=False)
    save_picture(lch.plots.saliency_text(maps), args.pictures / "saliency-text.png", width=700)


def run(args):
    """Compare each map with a random network's, the photo's edges and the output's map. `--pictures` only draws."""
    if args.pictures:
        save_example_maps(args)
        return
    photos = [example.value for example in lch.open_data(args.folder).read()]
    photos = photos[:: len(photos) // args.photos][: args.photos]
    rows = []
    for name, hidden_layer in HIDDEN_LAYERS.items():
        model = model_of(args, name)
        spans = {"hidden": lch.Span(end=hidden_layer), "output": lch.Span()}
        for photo in photos:
            maps = lch.saliency_maps(
                model, photo, spans.values(), n_samples=args.n_samples, batch_size=4, progress=False
            )
            edges = torch.hypot(*torch.gradient(maps.pixels.mean(dim=0)))
            for (depth, span), to_random in zip(spans.items(), maps.similarity().itertuples(), strict=True):
                row = {"random: cosine": to_random.cosine, "random: rank": to_random.rank_correlation}
                row["edges, trained"] = rank_correlation(maps.strengths(span), edges)
                row["edges, random"] = rank_correlation(maps.strengths(span, random=True), edges)
                row["the output's map"] = rank_correlation(maps.strengths(span), maps.strengths(lch.Span()))
                rows.append({"model": name, "to": depth, **row})
    table = pd.DataFrame(rows).groupby(["model", "to"], sort=False).agg(["mean", "sem"])
    show(f"How like each map is to others, over {args.photos} photos", table)
