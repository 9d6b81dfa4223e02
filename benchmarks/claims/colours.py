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
from benchmarks.common.networks import conv_net, train_classifier
from benchmarks.common.pictures import add_pictures_argument, save_picture

COLOURS = torch.tensor([colorsys.hsv_to_rgb(hue / 10, 1, 1) for hue in range(10)])
SPANS = {"from the pixels": lch.Span(), "from the head": lch.Span("1")}
READOUTS = {"sum": None, "largest logit": lambda logits: logits.amax(dim=1)}


def add_arguments(parser):
    parser.add_argument("folder", type=Path, help="with Fashion-MNIST's four .gz files")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=600)
    add_pictures_argument(parser)


def read_fashion_mnist(folder, split, count):
    """Return a split's first images, scaled to between 0 and 1, and their labels."""

    def read_values(name, header_bytes):
        content = gzip.decompress((folder / f"{split}-{name}-ubyte.gz").read_bytes())
        return torch.from_numpy(np.frombuffer(content, "uint8", offset=header_bytes).copy())

    images = read_values("images-idx3", 16).view(-1, 1, 28, 28)
    return images[:count] / 255, read_values("labels-idx1", 8)[:count].long()


def tint(images, labels, correlation, generator):
    """Return tinted images and their colours: the label's with probability `correlation`, or else any of the ten."""
    follows_label = torch.rand(len(labels), generator=generator) < correlation
    colours = labels.where(follows_label, torch.randint(10, labels.shape, generator=generator))
    return images * COLOURS[colours][..., None, None], colours


def probe_accuracy(features, colours):
    """Return the accuracy in percent, on the second half of the images, of a colour probe fitted on the first."""
    half = len(features) // 2
    probe = lch.probes.logistic_probe(C=0.1).fit(features[:half].flatten(1), colours[:half])
    return 100 * probe.score(features[half:].flatten(1), colours[half:])


def accuracies_of(net, images, labels, colours):
    """Return a network's own accuracy, and a colour probe's on its activations and on each kind of centroid."""
    convolutions, head = net
    with torch.no_grad():
        row = {"class %": 100 * (net(images).argmax(dim=1).cpu() == labels).float().mean().item()}
        row["activations"] = probe_accuracy(head[:2](convolutions(images)), colours)
    for span_name, span in SPANS.items():
        for readout_name, readout in READOUTS.items():
            centroids = [lch.compute_centroids(net, batch, span, readout=readout) for batch in images.split(500)]
            row[f"{span_name}, {readout_name}"] = probe_accuracy(torch.cat(centroids), colours)
    return row


def run(args):
    """Train a network on tinted images for each correlation and seed, and print the mean accuracies."""
    train_images, train_labels = read_fashion_mnist(args.folder, "train", 20_000)
    train_labels_on_device = train_labels.to(args.device)
    test_images, test_labels = read_fashion_mnist(args.folder, "t10k", 4000)
    rows = []
    for correlation in (0, 0.2, 0.4, 0.6, 0.8, 1):
        for seed in range(args.seeds):
            generator = torch.Generator().manual_seed(seed)
            train = tint(train_images, train_labels, correlation, generator)[0].to(args.device)
            test, colours = tint(test_images, test_labels, correlation, generator)
            net = conv_net(3, seed).to(args.device)
            train_classifier(net, train, train_labels_on_device, steps=args.steps, batch_size=64, seed=seed)
            rows.append({"correlation": correlation, **accuracies_of(net, test.to(args.device), test_labels, colours)})
    groups = pd.DataFrame(rows).groupby("correlation")
    show(f"The colour probe's accuracy, over {args.seeds} seeds", groups.mean())
    print(f"The largest deviation over seeds: {groups.std().max(axis=None):.1f}")
    if args.pictures:
        axes = {"value": "colour probe's accuracy, %", "variable": "", "correlation": "correlation of colour and class"}
        figure = px.line(groups.mean().drop(columns="class %"), markers=True, labels=axes, template="plotly_white")
        save_picture(figure, args.pictures / "colours.png")
