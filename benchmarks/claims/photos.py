"""The paper's Figure 8 and Appendix H: local centroids of trained and random networks, at two depths."""

from pathlib import Path

import pandas as pd
import torch
from PIL import Image

import lch_lens as lch
from benchmarks.common.measure import model_of, show
from benchmarks.common.pictures import add_pictures, save_picture

HIDDEN = {"microsoft/resnet-50": "resnet.encoder.stages.1", "google/vit-base-patch16-224": "blocks.3.hook_out"}


def add_arguments(parser):
    parser.add_argument("folder", type=Path, help="of photos")
    parser.add_argument("--photos", type=int, default=6, help="how many, evenly spaced")
    parser.add_argument("--n-samples", type=int, default=16)
    add_pictures(parser)


def correlation(a, b):
    return pd.Series(a.flatten()).corr(pd.Series(b.flatten()), method="spearman")


def pictures(args):
    """Of scikit-image's cat, which Stefan van der Walt gave to the public domain."""
    from skimage import data

    name = "microsoft/resnet-50"
    maps = lch.saliency_maps(
        model_of(args, name), Image.fromarray(data.chelsea()), [lch.Span(end=HIDDEN[name]), lch.Span()]
    )
    lch.plots.saliency_picture(maps).save(args.pictures / "saliency.jpg", quality=88)
    prompt = "When Mary and John went to the store, John gave a drink to"
    maps = lch.saliency_maps(model_of(args, "gpt2"), prompt, answer=" Mary", noise=0.02, prepend_bos=False)
    save_picture(lch.plots.saliency_text(maps), args.pictures / "saliency-text.png", width=700)


def run(args):
    if args.pictures:
        return pictures(args)
    photos, rows = [example.value for example in lch.open_data(args.folder).read()], []
    for name, hidden in HIDDEN.items():
        model, spans = model_of(args, name), {"hidden": lch.Span(end=hidden), "output": lch.Span()}
        for photo in photos[:: len(photos) // args.photos][: args.photos]:
            maps = lch.saliency_maps(
                model, photo, spans.values(), n_samples=args.n_samples, batch_size=4, progress=False
            )
            edges = torch.hypot(*torch.gradient(maps.pixels.mean(dim=0)))
            for (depth, span), alike in zip(spans.items(), maps.similarity().itertuples(), strict=True):
                row = {"random: cosine": alike.cosine, "random: rank": alike.rank_correlation}
                row["edges, trained"] = correlation(maps.strengths(span), edges)
                row["edges, random"] = correlation(maps.strengths(span, random=True), edges)
                row["the output's map"] = correlation(maps.strengths(span), maps.strengths(lch.Span()))
                rows.append({"model": name, "to": depth, **row})
    table = pd.DataFrame(rows).groupby(["model", "to"], sort=False).agg(["mean", "sem"])
    return show(f"How like each map is to others, over {args.photos} photos", table)
