"""Extraction's rate beside a bare forward pass to the same layer, and its peak memory at ten times the data."""

import tempfile
from pathlib import Path

import pandas as pd
import torch
from PIL import Image

import lch_lens as lch
from benchmarks.common.measure import (
    call_in_new_process,
    compare_costs,
    model_of,
    process_peak_mb,
    show,
    with_token_rates,
)
from lch_lens.data.batching import Batches, Preprocessor
from lch_lens.models import anatomy_of


def add_arguments(parser):
    """Add this benchmark's arguments to its command."""
    parser.add_argument("data", help="a file of texts, such as likely.csv of The Geometry of Truth")
    parser.add_argument("--model", default="gpt2")
    parser.add_argument("--layer", type=int, default=6)
    parser.add_argument("--examples", type=int, default=256, help="for the rate")
    parser.add_argument("--memory-examples", type=int, default=1024, help="for the memory, and ten times as many")
    parser.add_argument("--memory-layer", type=int, default=0)
    parser.add_argument("--photos", type=int, default=256, help="for the memory on images, and ten times as many")
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=5)


class NoisePhotos(torch.utils.data.Dataset):
    """Decoded images of 640 by 480 pixels. Each is made when it is asked for, so the data set takes no memory."""

    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return Image.effect_noise((640, 480), 20 + index % 50).convert("RGB")


def write_texts(args, count, folder, copies=1):
    """Write the first `count` texts to a file. Memory follows the longest batch, so more data means more copies."""
    texts = [example.value for example in lch.open_data(args.data, limit=count).read()]
    path = Path(folder) / "texts.jsonl"
    pd.DataFrame({"text": texts * copies}).to_json(path, orient="records", lines=True)
    return path


def extract(model, path, layer, args):
    """Extract one MLP's centroids from a file of texts, into a store beside the file."""
    options = {"batch_size": args.batch_size, "overwrite": True, "progress": False}
    return lch.extract(model, path, lch.Span.mlp(layer), path.parent / "store", **options)


def peak_on_texts(args, copies):
    """Extract from texts, and return the store's size and the peak memory of the process, which must be new."""
    model = model_of(args)
    with tempfile.TemporaryDirectory() as folder:
        store = extract(model, write_texts(args, args.memory_examples, folder, copies), args.memory_layer, args)
        store_bytes = sum(path.stat().st_size for path in store.path.iterdir())
    row = {"rows": len(store), "store MB": store_bytes / 1e6, "peak MB": process_peak_mb()}
    if "cuda" in args.device:
        row["peak GPU MB"] = torch.cuda.max_memory_allocated() / 1e6
    return row


def peak_on_photos(args, copies):
    """Extract from images, and return the number of rows and the peak memory of the process, which must be new."""
    model = model_of(args, "facebook/dinov2-small")
    options = {"tokens": "cls", "shard_size": 4096, "batch_size": args.batch_size, "progress": False}
    with tempfile.TemporaryDirectory() as folder:
        store = lch.extract(model, NoisePhotos(copies * args.photos), lch.Span.mlp(0), folder, **options)
    return {"rows": len(store), "peak MB": process_peak_mb()}


def show_rate(args):
    """Time extraction from a file to a store, beside forward passes to the same layer on the same batches."""
    model = model_of(args)
    with tempfile.TemporaryDirectory() as folder:
        path = write_texts(args, args.examples, folder)
        batches = list(Batches(Preprocessor(anatomy_of(model)), path, args.batch_size))

        @torch.no_grad()
        def bare_passes():
            for batch in batches:
                model(batch.input, stop_at_layer=args.layer + 1, **batch.kwargs)

        calls = {"bare, already tokenised": bare_passes, "extract": lambda: extract(model, path, args.layer, args)}
        costs = compare_costs(calls, args.rounds)
    n_tokens = sum(int(batch.kwargs["attention_mask"].sum()) for batch in batches)
    show(f"{n_tokens:,} tokens", with_token_rates(costs, n_tokens))


def run(args):
    """Print the peak memory on texts and on photos, at two sizes each, and then the rate."""
    peaks = {}
    for copies in (1, 10):
        peaks[f"{copies * args.memory_examples} texts"] = call_in_new_process(peak_on_texts, args, copies)
        peaks[f"{copies * args.photos} photos"] = call_in_new_process(peak_on_photos, args, copies)
    show("Memory", pd.DataFrame(peaks).T)
    show_rate(args)
