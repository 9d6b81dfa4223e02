"""The speed ratios on a GPU, on a Llama of 1B random weights, and then the offline tests. Nothing is downloaded."""

import copy
import logging
import os
import subprocess
import sys
import tempfile
import warnings
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch
import transformers

import lch_lens as lch
from benchmarks.common.circuit_tasks import HEADS_AND_NEURONS
from benchmarks.common.measure import compare_costs, show
from benchmarks.speed.precision_cost import METHODS, agreement_with_float32, calls_by_precision, in_half_precision
from lch_lens import Span, circuits

logger = logging.getLogger(__name__)

SIZES = {
    # The sizes of Llama 3.2 1B.
    "1b": {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128256},
    "rehearsal": {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 4, "vocab_size": 512},
}


def add_arguments(parser):
    parser.add_argument("--size", choices=list(SIZES), default="1b")
    parser.add_argument("--parts", nargs="+", default=list(PARTS), choices=list(PARTS))
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--test-seconds", type=int, default=300, help="after which the tests are stopped; 0 skips them")
    parser.set_defaults(dtype="bfloat16")


def random_llama(args):
    """Build the Llama on the device, with seeded weights, and leave the global random state as it was."""
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
    config = transformers.LlamaConfig(**SIZES[args.size], **heads, tie_word_embeddings=True, use_cache=False)
    with torch.random.fork_rng(devices=range(torch.cuda.device_count())), torch.device(args.device):
        torch.manual_seed(0)
        return transformers.LlamaForCausalLM(config).to(getattr(torch, args.dtype)).eval()


def random_tokens(model, *shape, seed=0):
    """Return random token ids. They leave out the first three, which are special tokens."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(3, model.config.vocab_size, shape, generator=generator).to(model.device)


def random_task(model):
    """Return a task of 32 pairs of 16 tokens, and a call that makes one forward pass over its prompts."""
    prompts = random_tokens(model, 32, 16)
    counterfactuals = random_tokens(model, 32, 16, seed=1)
    return circuits.Task(list(prompts), list(counterfactuals), toward=1), partial(model, prompts)


def show_beside_a_pass(title, forward, analysis, rounds):
    """Time an analysis beside a forward pass: in half precision, which its target is set for, and by default."""
    calls = {"one forward pass": forward, "half precision": partial(in_half_precision, analysis), "default": analysis}
    show(title, compare_costs(calls, rounds))


def time_caches(model, args):
    """Time caching MLPs' outputs with their centroids, beside caching only the outputs."""
    batch = random_tokens(model, 8, 512 if args.size == "1b" else 16)
    n_layers = model.config.num_hidden_layers

    def cache_outputs(layers):
        outputs = []
        with ExitStack() as hooks:
            for layer in layers:
                mlp = model.model.layers[layer].mlp
                hooks.enter_context(mlp.register_forward_hook(lambda module, inputs, output: outputs.append(output)))
            model(batch)

    for title, layers, target in (("One MLP", [n_layers // 2], "1.1"), ("Every MLP", range(n_layers), "1.25")):
        names = [f"model.layers.{layer}.mlp" for layer in layers]
        spans = [Span.mlp(layer) for layer in layers]
        cache_centroids = partial(lch.run_with_centroid_cache, model, batch, spans, names_filter=names)
        calls = {"activations": partial(cache_outputs, layers), "with centroids": cache_centroids}
        show(f"{title} (target {target})", compare_costs(calls, args.rounds, memory=True))


def time_sweeps(model, args):
    """Time scoring every neuron on one prompt, beside a forward pass."""
    prompt = random_tokens(model, 1, 20)
    sweep = partial(lch.neuron_attribution, model, prompt, progress=False)
    calls = {
        "one forward pass": partial(model, prompt),
        "at the point": partial(sweep, radius=0),
        "aimed": partial(sweep, radius=0, toward=1),
        "256 samples": sweep,
    }
    show("A sweep of every neuron", compare_costs(calls, args.rounds))


def time_gradient_effects(model, args):
    task, forward = random_task(model)
    effects = partial(circuits.effects, model, task, HEADS_AND_NEURONS, method="gradient", progress=False)
    show_beside_a_pass("Gradient effects on 32 pairs (target 2.5)", forward, effects, args.rounds)


def time_float32_path(model, args):
    """Print, for each method of effects, how near each choice of precision is to a float32 copy, and its cost."""
    task, _ = random_task(model)
    float32_copy = copy.deepcopy(model).float()
    print(f"\nThe model has {model.get_memory_footprint() / 1e6:.0f} MB of weights.", flush=True)
    for method in METHODS:
        pairs = task[:12] if method == "exact" else task  # Each exact effect takes a pass over all the pairs.
        options = {"method": method, "n_steps": 5, "n_exact": 20, "progress": False}
        effects = partial(circuits.effects, task=pairs, units=HEADS_AND_NEURONS, **options)
        calls = calls_by_precision(effects, model, float32_copy)
        title = f"The 20 largest effects by {method} on {len(pairs)} pairs, beside those of a float32 copy"
        show(title, agreement_with_float32(calls))
        rounds = min(3, args.rounds) if method == "gradient" else 1
        show(f"What float32 costs, by {method}", compare_costs(calls, rounds, memory=True))


def time_circuit(model, args):
    task, forward = random_task(model)
    find = partial(circuits.find, model, task, 200, HEADS_AND_NEURONS, progress=False)
    show_beside_a_pass("A circuit of 200 units (target 40)", forward, find, rounds=1)


def time_edges(model, args):
    task, forward = random_task(model)
    effects = partial(circuits.effects, model, task, "edges", method="gradient", progress=False)
    show_beside_a_pass("Every edge's effect on 32 pairs (target 4)", forward, effects, min(3, args.rounds))


def time_graph(model, args):
    prompt = random_tokens(model, 1, 20)
    reference = circuits.Reference.of(model, list(random_tokens(model, 16, 32, seed=1)))
    trace = partial(circuits.trace, model, prompt, reference=reference, check=False, progress=False)
    show_beside_a_pass("A graph of 30 nodes (target 15)", partial(model, prompt), trace, args.rounds)


def time_extraction(model, args):
    """Time extracting the middle MLP's centroids to a store, beside forward passes that end at that layer."""
    texts = random_tokens(model, 256, 128 if args.size == "1b" else 8)
    all_layers = model.model.layers
    middle = len(all_layers) // 2

    def bare_passes():
        model.model.layers = all_layers[: middle + 1]  # A transformers model has no `stop_at_layer`.
        try:
            for batch in texts.split(16):
                model.model(batch)
        finally:
            model.model.layers = all_layers

    with tempfile.TemporaryDirectory() as folder:
        rows = list(texts.cpu())
        extract = partial(lch.extract, model, rows, Span.mlp(middle), folder, overwrite=True, progress=False)
        calls = {"a bare pass": bare_passes, "extract": extract}
        show("Extraction (target 1.11, a rate of 0.9)", compare_costs(calls, min(3, args.rounds)))


PARTS = {
    "caches": time_caches,
    "sweeps": time_sweeps,
    "gradient_effects": time_gradient_effects,
    "float32_path": time_float32_path,
    "circuit": time_circuit,
    "edges": time_edges,
    "graph": time_graph,
    "extraction": time_extraction,
}


@torch.no_grad()
def run_parts(args):
    """Run each part, even if an earlier one fails, and return the names of the parts that raised an error."""
    model = random_llama(args)
    failed = []
    for name in args.parts:
        try:
            PARTS[name](model, args)
        except Exception:
            logger.exception("%s failed:", name)
            failed.append(name)
    return failed


def run_offline_tests(args):
    """Run the tests that download nothing on the device, and return whether they passed."""
    torch.cuda.empty_cache()
    workers = ["-n", str(min(12, os.cpu_count())), "--dist", "loadfile"]
    settings = {"LCH_TEST_DEVICE": args.device, "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-m", "pytest", "-q", "--tb=line", "-m", "not hub", *workers]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], env=os.environ | settings, timeout=args.test_seconds)
    return done.returncode == 0


def run(args):
    """Run the timings and then the tests, and exit with an error that names whatever failed."""
    warnings.simplefilter("ignore")
    failed = run_parts(args)
    if args.test_seconds and not run_offline_tests(args):
        failed.append("the tests")
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")
