"""All that a GPU is to show, with no download: the ratios on a Llama of 1B random weights, then the offline tests."""

import copy
import os
import subprocess
import sys
import tempfile
import traceback
import warnings
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch
import transformers

import lch_lens as lch
from benchmarks.common.circuit_tasks import BOTH
from benchmarks.common.measure import paired, show
from benchmarks.speed.precision_cost import METHODS, agreement, in_half_precision, ways
from lch_lens import Span, circuits

SIZES = {
    # Those of Llama 3.2 1B.
    "1b": {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128256},
    "rehearsal": {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 4, "vocab_size": 512},
}


def add_arguments(parser):
    parser.add_argument("--size", choices=list(SIZES), default="1b")
    parser.add_argument("--parts", nargs="+", default=list(PARTS), choices=list(PARTS))
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--test-seconds", type=int, default=300, help="after which the tests are stopped; 0 skips them")
    parser.set_defaults(dtype="bfloat16")


def llama(args):
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
    config = transformers.LlamaConfig(**SIZES[args.size], **heads, tie_word_embeddings=True, use_cache=False)
    with torch.random.fork_rng(devices=range(torch.cuda.device_count())), torch.device(args.device):
        torch.manual_seed(0)
        return transformers.LlamaForCausalLM(config).to(getattr(torch, args.dtype)).eval()


def random_tokens(model, *shape, seed=0):
    """Return tokens other than the first three, which are special."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(3, model.config.vocab_size, shape, generator=generator).to(model.device)


def random_task(model):
    """Return 32 pairs of 16 tokens, and one forward pass over their prompts."""
    prompts = random_tokens(model, 32, 16)
    counterfactuals = random_tokens(model, 32, 16, seed=1)
    return circuits.Task(list(prompts), list(counterfactuals), toward=1), partial(model, prompts)


def beside_a_pass(forward, analysis):
    """Return the calls that time an analysis in half precision, which is what its target is for, and by default."""
    return {"one forward pass": forward, "half precision": partial(in_half_precision, analysis), "default": analysis}


def caches(model, args):
    batch = random_tokens(model, 8, 512 if args.size == "1b" else 16)
    layers = range(model.config.num_hidden_layers)

    def cached(which):
        """Keep the MLPs' outputs, as run_with_cache does."""
        kept = []
        with ExitStack() as hooks:
            for layer in which:
                mlp = model.model.layers[layer].mlp
                hooks.enter_context(mlp.register_forward_hook(lambda *call: kept.append(call[2])))
            model(batch)

    for title, which, target in (("One MLP", [len(layers) // 2], "1.1"), ("Every MLP", layers, "1.25")):
        names = [f"model.layers.{layer}.mlp" for layer in which]
        centroids = partial(lch.run_with_centroid_cache, model, batch, list(map(Span.mlp, which)), names_filter=names)
        calls = {"activations": partial(cached, which), "with centroids": centroids}
        show(f"{title} (target {target})", paired(calls, args.rounds, memory=True))


def sweeps(model, args):
    prompt = random_tokens(model, 1, 20)
    sweep = partial(lch.neuron_attribution, model, prompt, progress=False)
    calls = {
        "one forward pass": partial(model, prompt),
        "at the point": partial(sweep, radius=0),
        "aimed": partial(sweep, radius=0, toward=1),
        "256 samples": sweep,
    }
    show("A sweep of every neuron", paired(calls, args.rounds))


def gradient_effects(model, args):
    task, forward = random_task(model)
    effects = partial(circuits.effects, model, task, BOTH, method="gradient", progress=False)
    show("Gradient effects on 32 pairs (target 2.5)", paired(beside_a_pass(forward, effects), args.rounds))


def float32_path(model, args):
    task = random_task(model)[0]
    float32_copy = copy.deepcopy(model).float()
    print(f"\nThe model has {model.get_memory_footprint() / 1e6:.0f} MB of weights.", flush=True)
    for method in METHODS:
        pairs = task[:12] if method == "exact" else task  # Each exact effect takes a pass over them.
        options = {"method": method, "n_steps": 5, "n_exact": 20, "progress": False}
        calls = ways(partial(circuits.effects, task=pairs, units=BOTH, **options), model, float32_copy)
        show(
            f"The 20 largest effects by {method} on {len(pairs)} pairs, beside those of a float32 copy",
            agreement(calls),
        )
        rounds = min(3, args.rounds) if method == "gradient" else 1
        show(f"What float32 costs, by {method}", paired(calls, rounds, memory=True))


def circuit(model, args):
    task, forward = random_task(model)
    find = partial(circuits.find, model, task, 200, BOTH, progress=False)
    show("A circuit of 200 units (target 40)", paired(beside_a_pass(forward, find), 1))


def edges(model, args):
    task, forward = random_task(model)
    effects = partial(circuits.effects, model, task, "edges", method="gradient", progress=False)
    show("Every edge's effect on 32 pairs (target 4)", paired(beside_a_pass(forward, effects), min(3, args.rounds)))


def graph(model, args):
    prompt = random_tokens(model, 1, 20)
    reference = circuits.Reference.of(model, list(random_tokens(model, 16, 32, seed=1)))
    trace = partial(circuits.trace, model, prompt, reference=reference, check=False, progress=False)
    show("A graph of 30 nodes (target 15)", paired(beside_a_pass(partial(model, prompt), trace), args.rounds))


def extraction(model, args):
    texts = random_tokens(model, 256, 128 if args.size == "1b" else 8)
    whole = model.model.layers
    middle = len(whole) // 2

    def bare():
        model.model.layers = whole[: middle + 1]
        try:
            for part in texts.split(16):
                model.model(part)
        finally:
            model.model.layers = whole

    with tempfile.TemporaryDirectory() as folder:
        rows = list(texts.cpu())
        extract = partial(lch.extract, model, rows, Span.mlp(middle), folder, overwrite=True, progress=False)
        calls = {"a bare pass": bare, "extract": extract}
        show("Extraction (target 1.11, a rate of 0.9)", paired(calls, min(3, args.rounds)))


PARTS = {
    part.__name__: part for part in (caches, sweeps, gradient_effects, float32_path, circuit, edges, graph, extraction)
}


@torch.no_grad()
def failed_parts(args):
    """Run each part, which prints its own timings. Return the names of those that raised an error."""
    model = llama(args)
    failed = []
    for name in args.parts:
        try:
            PARTS[name](model, args)
        except Exception:
            print(f"\n{name} failed:\n{traceback.format_exc()}", flush=True)
            failed.append(name)
    return failed


def tests_pass(args):
    torch.cuda.empty_cache()
    workers = ["-n", str(min(12, os.cpu_count())), "--dist", "loadfile"]
    settings = {"LCH_TEST_DEVICE": args.device, "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-m", "pytest", "-q", "--tb=line", "-m", "not hub", *workers]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], env=os.environ | settings, timeout=args.test_seconds)
    return done.returncode == 0


def run(args):
    warnings.simplefilter("ignore")
    failed = failed_parts(args)
    if args.test_seconds and not tests_pass(args):
        failed.append("the tests")
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")
