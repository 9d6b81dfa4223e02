"""Ten times the usual batch and context, and a thousand calls in a row."""

import gc

import pandas as pd
import torch

import lch_lens as lch
from benchmarks.common.measure import model_of, process_peak, show, timed
from lch_lens import Span


def add_arguments(parser):
    parser.add_argument("--model", default="EleutherAI/pythia-70m")
    parser.add_argument("--calls", type=int, default=1000)


def held(device):
    """Return the process's peak memory in MB, or what it now holds of a GPU's."""
    if "cuda" in device:
        return torch.cuda.memory_allocated() / 1e6
    return process_peak()


def run(args):
    model, generator = model_of(args), torch.Generator().manual_seed(0)
    spans, prompt = [Span.mlp(1), Span.blocks(0, 1)], "The cat sat on the"
    calls = {
        "run_with_centroid_cache": lambda: lch.run_with_centroid_cache(model, prompt, spans, stop_at_layer=2),
        "compute_centroids": lambda: lch.compute_centroids(model, prompt, spans[1]),
        "neuron_attribution": lambda: lch.neuron_attribution(model, prompt, [0], n_samples=8),
        "local_centroid": lambda: lch.local_centroid(model, prompt, Span(end="blocks.0.hook_out"), n_samples=2),
    }
    gc.disable()  # Nothing should wait for the collector.
    memory = {}
    for name, call in calls.items():
        readings = [(call(), held(args.device))[1] for _ in range(args.calls)]
        memory[name] = {"after a tenth": readings[args.calls // 10], "at the end": readings[-1]}
    gc.enable()
    show(f"MB, over {args.calls} calls of each", pd.DataFrame(memory).T)

    table = {}
    for shape in ((80, 128), (1, 1280)):
        tokens = torch.randint(1, 10_000, shape, generator=generator).to(args.device)
        for span in spans:
            whole, seconds = timed(
                lambda tokens=tokens, span=span: lch.compute_centroids(model, tokens, span, pos=99, end_pos=99)
            )
            alone = lch.compute_centroids(model, tokens[-1:, :100], span, pos=-1, end_pos=-1)
            table[f"{span}, {shape}"] = {
                "seconds": seconds,
                "error x 1e6": float(1e6 * (whole[-1] - alone[0]).norm() / alone.norm()),
            }
    show("Beside the same position of one short example", pd.DataFrame(table).T)
