"""Time and memory on a GPU, on Llamas of 1B and 8B random weights. Nothing is downloaded."""

import copy
import cProfile
import gc
import logging
import os
import pstats
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

import pandas as pd
import torch
import transformers
from torch.profiler import profile

import lch_lens as lch
from benchmarks.common.circuit_tasks import HEADS_AND_NEURONS
from benchmarks.common.measure import peak_bytes, process_peak_mb, show, time_call
from benchmarks.speed.precision_cost import METHODS, agreement_with_float32, calls_by_precision, in_half_precision
from lch_lens import Span, circuits

logger = logging.getLogger(__name__)

LLAMA_3 = {"vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8}
TINY = {"vocab_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2}
SIZES = {
    # The sizes of Llama 3.2 1B and of Llama 3.1 8B.
    "1b": LLAMA_3 | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16},
    "8b": LLAMA_3 | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
    "rehearsal": TINY | {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 3},
}
LONG_PROMPT = 1000
REHEARSED_PROMPT = 16
"""The most tokens that a prompt has in a rehearsal."""
SECONDS_OF_REPEATS = 1.5
"""A call is repeated until its repeats have taken this long."""
SECONDS_WITHOUT_REPEAT = 4
"""A call that takes longer than this is made only once, as warming up is a small part of it."""
SECONDS_PROFILED = 2
"""torch takes minutes to sum up a longer record."""
PROFILE_ROWS = 25


def add_arguments(parser):
    parser.add_argument("--size", choices=["full", "rehearsal"], default="full", help="a rehearsal suits a CPU")
    parser.add_argument("--parts", nargs="+", default=list(PARTS), choices=list(PARTS))
    parser.add_argument("--profile", choices=list(PARTS), help="profile this part's calls, and run no other")
    parser.add_argument("--rounds", type=int, default=9, help="the most times that a call is repeated")
    parser.add_argument("--call-seconds", type=int, default=30, help="after which one call is given up")
    parser.add_argument("--test-seconds", type=int, default=0, help="then run the offline tests, for at most this long")
    parser.set_defaults(dtype="bfloat16")


def random_llama(size, args):
    """Build a Llama directly on the device and in the dtype, with seeded weights. Global state is left as it was."""
    sizes = SIZES["rehearsal" if args.size == "rehearsal" else size]
    config = transformers.LlamaConfig(**sizes, tie_word_embeddings=size == "1b", use_cache=False)
    with ExitStack() as stack, torch.random.fork_rng(range(torch.cuda.device_count())), torch.device(args.device):
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(getattr(torch, args.dtype))
        torch.manual_seed(0)
        return transformers.LlamaForCausalLM(config).eval()


def random_tokens(model, n_prompts, length, seed=0):
    """Return prompts of random token ids. They leave out the first three, which are special tokens."""
    if model.config.vocab_size == TINY["vocab_size"]:
        length = min(length, REHEARSED_PROMPT)
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(3, model.config.vocab_size, (n_prompts, length), generator=generator).to(model.device)


def random_task(model, n_pairs=32, length=16):
    """Return a task whose pairs share no tokens, so that no prefix is saved, and its prompts."""
    prompts = random_tokens(model, n_pairs, length)
    counterfactuals = random_tokens(model, n_pairs, length, seed=1)
    return circuits.Task(list(prompts), list(counterfactuals), toward=1), prompts


@torch.enable_grad()
def backward_pass(model, prompts):
    """Take the gradient of one logit at the last token in the embeddings, with plain torch and frozen weights."""
    model.requires_grad_(False)
    try:
        embeddings = model.get_input_embeddings()(prompts).requires_grad_()
        logits = model(inputs_embeds=embeddings, logits_to_keep=1).logits
        torch.autograd.grad(logits[..., 1].sum(), embeddings)
    finally:
        model.requires_grad_(True)


def beside_forward(model, prompts):
    return {"one forward pass": partial(model, prompts)}


def beside_backward(model, prompts):
    return {"one backward pass": partial(backward_pass, model, prompts)}


def in_both_precisions(analysis):
    """Return calls of an analysis in half precision, which its target is set for, and as it runs by default."""
    return {"half precision": partial(in_half_precision, analysis), "default": analysis}


# Each part yields titles, each with the calls to compare. The first call is what the others are divided by.


def cache_calls(model, batch, layers):
    """Return calls that cache some MLPs' outputs, without and with their centroids."""

    def cache_outputs():
        outputs = []
        with ExitStack() as hooks:
            for layer in layers:
                mlp = model.model.layers[layer].mlp
                hooks.enter_context(mlp.register_forward_hook(lambda module, inputs, output: outputs.append(output)))
            model(batch)

    names = [f"model.layers.{layer}.mlp" for layer in layers]
    spans = [Span.mlp(layer) for layer in layers]
    cache_centroids = partial(lch.run_with_centroid_cache, model, batch, spans, names_filter=names)
    return {"activations": cache_outputs, "with centroids": cache_centroids}


def caches(model):
    batch = random_tokens(model, 8, 512)
    n_layers = model.config.num_hidden_layers
    yield "One MLP (target 1.1)", cache_calls(model, batch, [n_layers // 2])
    yield "Every MLP (target 1.25)", cache_calls(model, batch, range(n_layers))


def sweep_calls(model, prompt):
    """Return calls that score every neuron at a prompt's last token."""
    sweep = partial(lch.neuron_attribution, model, prompt, progress=False)
    return {"at the point": partial(sweep, radius=0), "aimed": partial(sweep, radius=0, toward=1), "256 samples": sweep}


def sweeps(model):
    prompt = random_tokens(model, 1, 20)
    yield "A sweep of every neuron", beside_forward(model, prompt) | sweep_calls(model, prompt)


def gradient_effects(model):
    task, prompts = random_task(model)
    effects = partial(circuits.effects, model, task, HEADS_AND_NEURONS, method="gradient", progress=False)
    yield "Gradient effects on 32 pairs (target 2.5)", beside_forward(model, prompts) | in_both_precisions(effects)


def float32_path(model):
    """Also print, for each method of effects, how near each choice of precision is to a float32 copy."""
    task, _ = random_task(model)
    float32_copy = copy.deepcopy(model).float()
    for method in METHODS:
        pairs = task[:12] if method == "exact" else task  # Each exact effect takes a pass over all the pairs.
        options = {"method": method, "n_steps": 5, "n_exact": 20, "progress": False}
        effects = partial(circuits.effects, task=pairs, units=HEADS_AND_NEURONS, **options)
        calls = calls_by_precision(effects, model, float32_copy)
        compared = {way: call for way, call in calls.items() if way != 'precision="float32"'}
        title = f"The 20 largest effects by {method} on {len(pairs)} pairs, beside those of a float32 copy"
        show(title, agreement_with_float32(compared))
        if method == "gradient":
            yield "What float32 costs, by gradient", calls


def circuit(model):
    task, prompts = random_task(model)
    find = partial(circuits.find, model, task, 200, HEADS_AND_NEURONS, progress=False)
    yield "A circuit of 200 units (target 40)", beside_forward(model, prompts) | in_both_precisions(find)


def edges(model):
    task, prompts = random_task(model)
    effects = partial(circuits.effects, model, task, "edges", method="gradient", progress=False)
    yield "Every edge's effect on 32 pairs (target 4)", beside_forward(model, prompts) | in_both_precisions(effects)


def trace_call(model, prompt, size):
    """Return a call of `trace` without its checks, with a reference that is made beforehand."""
    reference = circuits.Reference.of(model, list(random_tokens(model, 16, 32, seed=1)), progress=False)
    return partial(circuits.trace, model, prompt, size=size, reference=reference, check=False, progress=False)


def graph(model):
    prompt = random_tokens(model, 1, 20)
    trace = trace_call(model, prompt, size=30)
    yield "A graph of 30 nodes (target 15)", beside_forward(model, prompt) | in_both_precisions(trace)


def extraction(model):
    """Extracting the middle MLP's centroids to a store, beside forward passes that end at that layer."""
    texts = random_tokens(model, 256, 128)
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
        yield "Extraction (target 1.11, a rate of 0.9)", {"a bare pass": bare_passes, "extract": extract}


def long_cache(model):
    prompt = random_tokens(model, 1, LONG_PROMPT)
    calls = cache_calls(model, prompt, range(model.config.num_hidden_layers))
    yield "Every MLP's cache, on 1,000 tokens", beside_backward(model, prompt) | calls


def long_sweep(model):
    prompt = random_tokens(model, 1, LONG_PROMPT)
    yield "A sweep of every neuron, on 1,000 tokens", beside_backward(model, prompt) | sweep_calls(model, prompt)


def long_effects(model):
    task, prompts = random_task(model, 1, LONG_PROMPT)
    effects = partial(circuits.effects, model, task, HEADS_AND_NEURONS, progress=False)
    calls = in_both_precisions(partial(effects, method="gradient"))
    calls["by 5 steps of the path"] = partial(effects, n_steps=5)
    yield "Gradient effects on a pair of 1,000 tokens", beside_backward(model, prompts) | calls


def long_effects_by_position(model):
    """Only the top rows are asked for: a table of every unit at every position would have 460 million."""
    task, prompts = random_task(model, 1, LONG_PROMPT)

    def top_effects(precision="auto"):
        options = {"method": "gradient", "by_position": True, "precision": precision, "progress": False}
        return circuits.effects(model, task, HEADS_AND_NEURONS, **options).top()

    calls = beside_backward(model, prompts) | in_both_precisions(top_effects)
    yield "The top gradient effects by position, on a pair of 1,000 tokens (memory target 1.3)", calls


def small_circuit(model):
    task, prompts = random_task(model, 8)
    find = partial(circuits.find, model, task, 100, HEADS_AND_NEURONS, progress=False)
    yield "A circuit of 100 units, on 8 pairs of 16 tokens", beside_backward(model, prompts) | in_both_precisions(find)


def long_edges(model):
    task, prompts = random_task(model, 1, LONG_PROMPT)
    effects = partial(circuits.effects, model, task, "edges", method="gradient", progress=False)
    calls = beside_backward(model, prompts) | in_both_precisions(effects)
    yield "Every edge's effect on a pair of 1,000 tokens (memory target 2)", calls


def long_graph(model):
    prompt = random_tokens(model, 1, LONG_PROMPT)
    trace = trace_call(model, prompt, size=10)
    calls = beside_backward(model, prompt) | in_both_precisions(trace) | {"checked": partial(trace, check=True)}
    yield "A graph of 10 nodes, on 1,000 tokens (memory target 1.3)", calls


PARTS = {
    "1b-caches": caches,
    "1b-sweeps": sweeps,
    "1b-effects": gradient_effects,
    "1b-float32": float32_path,
    "1b-find": circuit,
    "1b-edges": edges,
    "1b-trace": graph,
    "1b-extraction": extraction,
    "8b-caches": long_cache,
    "8b-sweeps": long_sweep,
    "8b-effects": long_effects,
    "8b-find": small_circuit,
    "8b-edges": long_edges,
    "8b-trace": long_graph,
    "8b-by-position": long_effects_by_position,
}
"""Each name starts with the size of the model that the part runs on."""


class OutOfTime(BaseException):
    """A call took too long. It is no `Exception`, so that the code which it interrupts can't catch it."""


@contextmanager
def time_limit(seconds):
    """Raise `OutOfTime` within the `with` block once it has taken this many seconds."""

    def give_up(signal_number, frame):
        raise OutOfTime(f"The call was given up after {seconds} s.")

    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(seconds)
    try:
        yield
    finally:
        signal.alarm(0)


def free_memory():
    gc.collect()
    torch.cuda.empty_cache()


def cost_of(call, args):
    """Return a call's time and peak memory when it is first made, and its median time over a few repeats."""
    with time_limit(args.call_seconds):
        peak, first_seconds = time_call(partial(peak_bytes, call))
    repeats = []
    while first_seconds < SECONDS_WITHOUT_REPEAT and len(repeats) < args.rounds and sum(repeats) < SECONDS_OF_REPEATS:
        repeats.append(time_call(call)[1])
    seconds = statistics.median(repeats or [first_seconds])
    return {"first ms": 1000 * first_seconds, "ms": 1000 * seconds, "peak MB": peak / 1e6}


def show_costs(title, calls, args):
    """Print the calls' costs and their ratios to the first one's, and return whether all of them ran to their end."""
    costs = {}
    for name, call in calls.items():
        try:
            costs[name] = cost_of(call, args)
        except (Exception, OutOfTime):
            logger.exception("%s: %s failed.", title, name)
        if name not in costs:
            free_memory()  # Only now has the error let go of the call's tensors.
    table = pd.DataFrame.from_dict(costs, "index").reindex(index=list(calls), columns=["first ms", "ms", "peak MB"])
    table.insert(2, "ratio", table["ms"] / table["ms"].iloc[0])
    table["peak ratio"] = table["peak MB"] / table["peak MB"].iloc[0]
    show(title, table)
    return len(costs) == len(calls)


def show_profiles(title, calls, args):
    """Print where each call but the first spends its time, in torch's operations and in Python. Return True."""
    sort_key = "self_cpu_time_total" if args.device == "cpu" else "self_device_time_total"
    for name, call in list(calls.items())[1:]:
        _, seconds = time_call(call)  # This also warms it up.
        print(f"\n{title}: {name}, which first took {seconds:.2f} s", flush=True)
        with cProfile.Profile() as python_profile:
            time_call(call)
        statistics_of_python = pstats.Stats(python_profile)
        statistics_of_python.sort_stats("cumulative").print_stats("lch_lens", PROFILE_ROWS)
        statistics_of_python.sort_stats("tottime").print_stats(PROFILE_ROWS // 2)
        print(f"Torch's profile, of at most the first {SECONDS_PROFILED} s:")
        with profile() as torch_profile, suppress(OutOfTime), time_limit(SECONDS_PROFILED):
            time_call(call)
        print(torch_profile.key_averages().table(sort_key, row_limit=PROFILE_ROWS // 2), flush=True)
    return True


def run_part(name, model, args):
    """Run one part, print how long it took, and return whether all of it worked."""
    report = show_profiles if args.profile else show_costs
    start = time.perf_counter()
    try:
        outcomes = [report(title, calls, args) for title, calls in PARTS[name](model)]
    except Exception:
        logger.exception("%s failed.", name)
        outcomes = [False]
    free_memory()
    seconds = time.perf_counter() - start
    print(f"{name} took {seconds:.1f} s. The host's memory has peaked at {process_peak_mb():,.0f} MB.", flush=True)
    return all(outcomes)


@torch.no_grad()
def run_parts(size, names, args):
    """Build the model of one size and run these parts on it. Return the names of those that failed."""
    model, seconds = time_call(partial(random_llama, size, args))
    megabytes = model.get_memory_footprint() / 1e6
    print(f"\nThe {size} model has {megabytes:,.0f} MB of weights, and took {seconds:.1f} s to build.", flush=True)
    return [name for name in names if not run_part(name, model, args)]


def run_offline_tests(args):
    """Run the tests that download nothing on the device, and return whether they passed."""
    workers = ["-n", str(min(12, os.cpu_count())), "--dist", "loadfile"]
    settings = {"LCH_TEST_DEVICE": args.device, "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-m", "pytest", "-q", "--tb=line", "-m", "not hub", *workers]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], env=os.environ | settings, timeout=args.test_seconds)
    return done.returncode == 0


def run(args):
    """Run the parts, each even if an earlier one failed, and then any tests. Exit with the names of what failed."""
    warnings.simplefilter("ignore")
    chosen = [args.profile] if args.profile else args.parts
    failed = []
    for size in ("1b", "8b"):
        names = [name for name in chosen if name.startswith(size)]
        if names:
            failed += run_parts(size, names, args)
            free_memory()
    if args.test_seconds and not run_offline_tests(args):
        failed.append("the tests")
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")
