"""Trace photos with the default settings, and measure what removing each graph does to its photo and to another."""

import math
import time
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pandas as pd
import torch
from transformers import AutoImageProcessor, AutoModelForImageClassification

import lch_lens as lch
from benchmarks.common.measure import show, time_call
from lch_lens.data.readers.images import decode_image


def add_arguments(parser):
    """Add this benchmark's options."""
    parser.add_argument("folder", type=Path, help="of photos")
    parser.add_argument("--photos", type=int, default=10, help="how many, evenly spaced")
    parser.add_argument("--model", default="google/vit-base-patch16-224")
    parser.add_argument("--units-only", action="store_true", help="choose the same units in under half the time")
    parser.add_argument("--save", type=Path, help="a folder to write the graphs to")


@torch.no_grad()
def probabilities_of(model, pixels):
    """Return each class's probability for one image, by the plain model."""
    return model(pixels).logits[0].float().softmax(dim=0)


def share_left(model, graph, pixels):
    """Return the share of the probability of an image's likeliest class that is left without a graph's units."""
    probability, top_class = probabilities_of(model, pixels).max(dim=0)
    with graph.knockout(model):
        return float(probabilities_of(model, pixels)[top_class] / probability)


def trace_units(model, photo):
    """Return a photo's graph without regions or measured groups, which have no say in the choice of its units."""
    skipped = {"find_regions": lambda *_: [], "GroupRemoval": lambda *_: None}
    with patch.multiple("lch_lens.circuits.tracing.prompt_tracing", **skipped):
        return lch.circuits.trace(model, photo, batch_size=16, progress=False)


def measure_photo(model, graph, pixels, other_pixels):
    """Return one photo's row of the results, without its cost."""
    return {
        "probability": graph.probability,
        "left": share_left(model, graph, pixels),
        "left by random units": graph.checks.set_index("removed")["left"]["random units like the graph"],
        "left of the next photo": share_left(model, graph, other_pixels),
    }


def run(args):
    """Print each photo's figures, and their medians. A graph's cost is given in forward passes of its photo."""
    model = AutoModelForImageClassification.from_pretrained(args.model).to(args.device, getattr(torch, args.dtype))
    processor = AutoImageProcessor.from_pretrained(args.model)
    examples = list(lch.open_data(args.folder).read())
    spacing = math.ceil(len(examples) / args.photos)
    examples = examples[spacing // 2 :: spacing]
    photos = [decode_image(example) for example in examples]
    pixels = processor(images=photos, return_tensors="pt")["pixel_values"].to(model.device, model.dtype).split(1)
    clock = time.process_time if args.device == "cpu" else time.perf_counter
    trace = trace_units if args.units_only else partial(lch.circuits.trace, progress=False)

    rows = {}
    for number, example in enumerate(examples):
        graph, seconds = time_call(partial(trace, model, photos[number]), clock)
        _, pass_seconds = time_call(partial(probabilities_of, model, pixels[number]), clock)
        figures = measure_photo(model, graph, pixels[number], pixels[(number + 1) % len(pixels)])
        rows[example.name] = {**figures, "seconds": seconds, "passes": seconds / pass_seconds}
        print(example.name, *(f"{name} {value:.3g}" for name, value in rows[example.name].items()), sep=", ")
        if args.save:
            graph.save(args.save / f"{Path(example.name).stem}.safetensors")
    table = pd.DataFrame.from_dict(rows, orient="index")
    show("Each photo's graph", pd.concat([table, table.median().to_frame("median").T]))
