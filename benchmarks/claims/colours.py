"""The paper's Figure 3, left: how well a probe reads an image's colour, as the colour's bearing on the label grows."""

import colorsys
import gzip
from pathlib import Path

import numpy as np
import pandas as pd
import plotly.express as px
import torch

import lch_lens as lch
from benchmarks.common.measure import show
from benchmarks.common.networks import conv_net, fit
from benchmarks.common.pictures import add_pictures, save_picture

COLOURS = torch.tensor([colorsys.hsv_to_rgb(hue / 10, 1, 1) for hue in range(10)])
SPANS = {"from the pixels": lch.Span(), "from the head": lch.Span("1")}
READOUTS = {"sum": None, "largest logit": lambda logits: logits.amax(dim=1)}


def add_arguments(parser):
    parser.add_argument("folder", type=Path, help="with Fashion-MNIST's four .gz files")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=600)
    add_pictures(parser)


def read(folder, part, count):
    images, labels = (
        torch.from_numpy(
            np.frombuffer(
                gzip.decompress((folder / f"{part}-{name}-ubyte.gz").read_bytes()), "uint8", offset=offset
            ).copy()
        )
        for name, offset in (("images-idx3", 16), ("labels-idx1", 8))
    )
    return images.view(-1, 1, 28, 28)[:count] / 255, labels[:count].long()


def coloured(images, labels, correlation, generator):
    """An image takes its label's colour with this probability, and otherwise any of the ten."""
    follows = torch.rand(len(labels), generator=generator) < correlation
    colours = labels.where(follows, torch.randint(10, labels.shape, generator=generator))
    return images * COLOURS[colours][..., None, None], colours


def accuracy(rows, colours):
    """Fit on the first half of the test images, and score on the second."""
    half, probe = len(rows) // 2, lch.probes.logistic_probe(C=0.1)
    return 100 * probe.fit(rows[:half].flatten(1), colours[:half]).score(rows[half:].flatten(1), colours[half:])


def run(args):
    (images, labels), test, rows = read(args.folder, "train", 20_000), read(args.folder, "t10k", 4000), []
    for correlation in (0, 0.2, 0.4, 0.6, 0.8, 1):
        for seed in range(args.seeds):
            generator = torch.Generator().manual_seed(seed)
            x, (held, colours) = (
                coloured(images, labels, correlation, generator)[0],
                coloured(*test, correlation, generator),
            )
            x, held = x.to(args.device), held.to(args.device)
            net = fit(
                conv_net(3, seed).to(args.device), x, labels.to(args.device), steps=args.steps, batch_size=64, seed=seed
            )
            with torch.no_grad():
                row = {"class %": 100 * (net(held).argmax(dim=1).cpu() == test[1]).float().mean().item()}
                row["activations"] = accuracy(net[1][:2](net[0](held)), colours)
            for where, span in SPANS.items():
                for name, readout in READOUTS.items():
                    centroids = torch.cat(
                        [lch.compute_centroids(net, part, span, readout=readout) for part in held.split(500)]
                    )
                    row[f"{where}, {name}"] = accuracy(centroids, colours)
            rows.append({"correlation": correlation, **row})
    groups = pd.DataFrame(rows).groupby("correlation")
    show(f"The colour probe's accuracy, over {args.seeds} seeds", groups.mean())
    print(f"The largest deviation over seeds: {groups.std().max(axis=None):.1f}")
    if args.pictures:
        names = {
            "value": "colour probe's accuracy, %",
            "variable": "",
            "correlation": "correlation of colour and class",
        }
        figure = px.line(groups.mean().drop(columns="class %"), markers=True, labels=names, template="plotly_white")
        save_picture(figure, args.pictures / "colours.png")
