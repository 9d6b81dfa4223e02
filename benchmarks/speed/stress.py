"""Ten times the usual batch and context, and a thousand calls in a row."""

import gc
from functools import partial

import pandas as pd
import torch

import lch_lens as lch
from benchmarks.common.measure import model_of, process_peak_mb, show, time_call
from lch_lens import Span

SPANS = [Span.mlp(1), Span.blocks(0, 1)]


def add_arguments(parser):
    parser.add_argument("--model", default="EleutherAI/pythia-70m")
    parser.add_argument("--calls", type=int, default=1000)


def memory_mb(device):
    """Return the MB that tensors now hold on a GPU, or on a CPU the process's peak."""
    if "cuda" in device:
        return torch.cuda.memory_allocated() / 1e6
    return process_peak_mb()


def show_memory_growth(model, args):
    """Repeat each kind of call, and print the memory early on and at the end. A leak shows as a difference."""
    prompt = "The cat sat on the"
    calls = {
        "run_with_centroid_cache": lambda: lch.run_with_centroid_cache(model, prompt, SPANS, stop_at_layer=2),
        "compute_centroids": lambda: lch.compute_centroids(model, prompt, Span.blocks(0, 1)),
        "neuron_attribution": lambda: lch.neuron_attribution(model, prompt, [0], n_samples=8),
        "local_centroid": lambda: lch.local_centroid(model, prompt, Span(end="blocks.0.hook_out"), n_samples=2),
    }
    gc.disable()  # Memory that only the garbage collector would free counts as a leak.
    table = {}
    for name, call in calls.items():
        readings = []
        for _ in range(args.calls):
            result = call()
            readings.append(memory_mb(args.device))
            del result  # It counts in its own reading, and not in the next call's peak.
        table[name] = {"after a tenth": readings[args.calls // 10], "at the end": readings[-1]}
    gc.enable()
    show(f"MB, over {args.calls} calls of each", pd.DataFrame(table).T)


def show_large_inputs(model, args):
    """Print how far a position's centroid, in a wide batch or a long text, is from that of its prefix run alone."""
    generator = torch.Generator().manual_seed(0)
    table = {}
    for shape in ((80, 128), (1, 1280)):
        tokens = torch.randint(1, 10_000, shape, generator=generator).to(args.device)
        for span in SPANS:
            in_batch, seconds = time_call(partial(lch.compute_centroids, model, tokens, span, pos=99, end_pos=99))
            alone = lch.compute_centroids(model, tokens[-1:, :100], span, pos=-1, end_pos=-1)
            error = float(1e6 * (in_batch[-1] - alone[0]).norm() / alone.norm())
            table[f"{span}, {shape}"] = {"seconds": seconds, "error x 1e6": error}
    show("Beside the same position of one short example", pd.DataFrame(table).T)


def run(args):
    model = model_of(args)
    show_memory_growth(model, args)
    show_large_inputs(model, args)
