"""Extraction's rate beside a bare forward pass to the same layer, and its peak memory at ten times the data."""

import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pandas as pd
import torch
from PIL import Image

import lch_lens as lch
from benchmarks.common.measure import model_of, paired, process_peak, show
from lch_lens.data.batching import Batches, Preprocessor
from lch_lens.models import anatomy_of


def add_arguments(parser):
    parser.add_argument("data", help="a file of texts, such as likely.csv of The Geometry of Truth")
    parser.add_argument("--model", default="gpt2")
    parser.add_argument("--layer", type=int, default=6)
    parser.add_argument("--examples", type=int, default=256, help="for the rate")
    parser.add_argument("--memory-examples", type=int, default=1024, help="for the memory, and ten times as many")
    parser.add_argument("--memory-layer", type=int, default=0)
    parser.add_argument("--photos", type=int, default=256, help="for the memory on images, and ten times as many")
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=5)


def texts_file(args, count, folder, copies=1):
    """Memory follows the longest batch, so more data means the same texts again."""
    texts = (example.value for example in lch.open_data(args.data, limit=count).read())
    path = Path(folder) / "texts.jsonl"
    pd.DataFrame({"text": list(texts) * copies}).to_json(path, orient="records", lines=True)
    return path


def extract(model, path, layer, args):
    options = {"batch_size": args.batch_size, "overwrite": True, "progress": False}
    return lch.extract(model, path, lch.Span.mlp(layer), path.parent / "store", **options)


def peak_memory(args, copies):
    """Run in a new process, whose own high-water mark is the measure."""
    with tempfile.TemporaryDirectory() as folder:
        store = extract(model_of(args), texts_file(args, args.memory_examples, folder, copies), args.memory_layer, args)
        size = sum(path.stat().st_size for path in store.path.iterdir())
    peak = {"peak MB": process_peak()}
    if "cuda" in args.device:
        peak["peak GPU MB"] = torch.cuda.max_memory_allocated() / 1e6
    return {"rows": len(store), "store MB": size / 1e6, **peak}


class Photos(torch.utils.data.Dataset):
    """Decoded photos of 640 by 480 pixels, made as they are asked for."""

    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return Image.effect_noise((640, 480), 20 + index % 50).convert("RGB")


def peak_on_photos(args, copies):
    model, options = model_of(args, "facebook/dinov2-small"), {"batch_size": args.batch_size, "progress": False}
    with tempfile.TemporaryDirectory() as folder:
        store = lch.extract(
            model, Photos(copies * args.photos), lch.Span.mlp(0), folder, tokens="cls", shard_size=4096, **options
        )
    return {"rows": len(store), "peak MB": process_peak()}


def run(args):
    peaks = {}
    for copies in (1, 10):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            peaks[f"{copies * args.memory_examples} texts"] = pool.submit(peak_memory, args, copies).result()
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            peaks[f"{copies * args.photos} photos"] = pool.submit(peak_on_photos, args, copies).result()
    show("Memory", pd.DataFrame(peaks).T)

    model = model_of(args)
    with tempfile.TemporaryDirectory() as folder:
        path = texts_file(args, args.examples, folder)
        batches = list(Batches(Preprocessor(anatomy_of(model)), path, args.batch_size))

        @torch.no_grad()
        def bare():
            for batch in batches:
                model(batch.input, stop_at_layer=args.layer + 1, **batch.kwargs)

        table = paired(
            {"bare, already tokenised": bare, "extract": lambda: extract(model, path, args.layer, args)}, args.rounds
        )
    tokens = sum(int(batch.kwargs["attention_mask"].sum()) for batch in batches)
    show(f"{tokens:,} tokens", table.assign(**{"tokens/s": 1000 * tokens / table["ms"], "rate": 1 / table["ratio"]}))
