"""Effects on a model in half precision: how near they are to float32's, and what computing in float32 costs."""

import copy
import time
import warnings
from functools import partial
from unittest import mock

import pandas as pd
import torch
import transformers

from benchmarks.common.measure import compare_costs, show
from lch_lens import circuits
from lch_lens.patching.precision import Precision

METHODS = ["gradient", "path", "exact"]


def add_arguments(parser):
    parser.add_argument("--models", nargs="+", default=["EleutherAI/pythia-70m", "gpt2"])
    parser.add_argument("--methods", nargs="+", default=METHODS, choices=METHODS)
    parser.add_argument("--parts", nargs="+", default=["agreement", "costs"], choices=["agreement", "costs"])
    parser.add_argument("--pairs", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    parser.set_defaults(dtype="bfloat16")


def in_half_precision(analysis, *args, **kwargs):
    """Run an analysis in the model's own precision, without the passes that would measure its noise."""
    with mock.patch.object(Precision, "choose"):
        return analysis(*args, precision="model", **kwargs)


def calls_by_precision(effects, model, float32_copy):
    """Return a call of `effects` for each choice of precision. The others' times are divided by the first one's."""
    return {
        "half precision": partial(in_half_precision, effects, model),
        "default": partial(effects, model),
        'precision="float32"': partial(effects, model, precision="float32"),
        "a float32 copy": partial(effects, float32_copy),
    }


def agreement_with_float32(calls):
    """Make each call of `calls_by_precision`, and return how near it comes to the float32 copy's 20 largest effects."""
    results = {name: call() for name, call in calls.items()}
    expected = results.pop("a float32 copy").to_frame()["effect"]
    largest = expected.abs().nlargest(20).index
    rows = {}
    for name, result in results.items():
        effects = result.to_frame()["effect"]
        errors = (effects[largest] / expected[largest] - 1).abs()
        rows[name] = {
            "computed in": result.computed_in,
            "within 10%": int((errors <= 0.1).sum()),
            "in its top 20": len(largest.intersection(effects.abs().nlargest(20).index)),
            "worst error, %": 100 * errors.max(),
        }
    return pd.DataFrame.from_dict(rows, "index")


def run(args):
    """Print, for each model and method, the agreement and the costs of every neuron's effect on the built-in task."""
    warnings.simplefilter("ignore")
    task = circuits.Task.example(args.pairs)
    # On a CPU that other programs share, the process's own time is the steadier measure.
    clock = time.process_time if args.device == "cpu" else time.perf_counter
    for name in args.models:
        model = transformers.AutoModelForCausalLM.from_pretrained(name).to(args.device, getattr(torch, args.dtype))
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        # A model with a name has its checkpoint's file mapped for a moment, which would count as the peak.
        model.name_or_path = model.config.name_or_path = ""
        float32_copy = copy.deepcopy(model).float()
        print(f"\n{name}: {model.get_memory_footprint() / 1e6:.0f} MB of weights")
        for method in args.methods:
            options = {"method": method, "n_steps": 5, "n_exact": 20, "processor": tokenizer, "progress": False}
            effects = partial(circuits.effects, task=task, **options)
            calls = calls_by_precision(effects, model, float32_copy)
            if "agreement" in args.parts:
                compared = {way: call for way, call in calls.items() if way != 'precision="float32"'}
                show(f"The 20 largest effects of neurons, by {method}", agreement_with_float32(compared))
            if "costs" in args.parts:
                costs = compare_costs(calls, args.rounds, memory=True, clock=clock)
                show(f"The cost of every neuron's effect, by {method}", costs)
