"""All that a GPU is to show, with no download: the ratios on a Llama of 1B random weights, then the offline tests."""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
import transformers

import lch_lens as lch
from benchmarks.measure import paired, show
from lch_lens import Span, circuits

SIZES = {
    # Those of Llama 3.2 1B.
    "1b": {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128256},
    "rehearsal": {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 4, "vocab_size": 512},
}


def add_arguments(parser):
    parser.add_argument("--size", choices=list(SIZES), default="1b")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--test-seconds", type=int, default=300, help="after which the tests are stopped; 0 skips them")
    parser.set_defaults(dtype="bfloat16")


def llama(args):
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
    config = transformers.LlamaConfig(**SIZES[args.size], **heads, tie_word_embeddings=True, use_cache=False)
    with torch.random.fork_rng(devices=range(torch.cuda.device_count())), torch.device(args.device):
        torch.manual_seed(0)
        return transformers.LlamaForCausalLM(config).to(getattr(torch, args.dtype)).eval()


def ratios(args, folder):
    model, generator = llama(args), torch.Generator().manual_seed(0)
    layers = range(model.config.num_hidden_layers)
    middle, quiet = len(layers) // 2, {"progress": False}

    def tokens(*shape):
        return torch.randint(model.config.vocab_size, shape, generator=generator).to(args.device)

    def cached(batch, which):
        """Keep the MLPs' outputs, as run_with_cache does."""
        kept = []
        hooks = [model.model.layers[i].mlp.register_forward_hook(lambda *call: kept.append(call[2])) for i in which]
        model(batch)
        for hook in hooks:
            hook.remove()

    batch = tokens(8, 512 if args.size == "1b" else 16)
    for title, which, target in (("One MLP", [middle], "1.1"), ("Every MLP", layers, "1.25")):
        names, spans = [f"model.layers.{i}.mlp" for i in which], list(map(Span.mlp, which))
        centroids = partial(lch.run_with_centroid_cache, model, batch, spans, names_filter=names)
        calls = {"activations": partial(cached, batch, which), "with centroids": centroids}
        show(f"{title} (target {target})", paired(calls, args.rounds, memory=True))

    prompt = tokens(1, 20)
    sweep = partial(lch.neuron_attribution, model, prompt, **quiet)
    calls = {"one forward pass": partial(model, prompt), "at the point": partial(sweep, radius=0)}
    show(
        "A sweep of every neuron",
        paired(calls | {"aimed": partial(sweep, radius=0, toward=1), "256 samples": sweep}, args.rounds),
    )

    clean, both = tokens(32, 16), ["heads", "neurons"]
    task = circuits.Task(list(clean), list(tokens(32, 16)), toward=1)
    calls = {"one forward pass": partial(model, clean)}
    gradient = partial(circuits.effects, model, task, both, method="gradient", **quiet)
    show("Gradient effects on 32 pairs (target 2.5)", paired(calls | {"effects": gradient}, args.rounds))
    show(
        "A circuit of 200 units (target 40)",
        paired(calls | {"find": partial(circuits.find, model, task, 200, both, **quiet)}, 1),
    )

    edges = partial(circuits.effects, model, task, "edges", method="gradient", **quiet)
    show("Every edge's effect on 32 pairs (target 4)", paired(calls | {"effects": edges}, min(3, args.rounds)))

    reference = circuits.Reference.of(model, list(tokens(16, 32)))
    graph = partial(circuits.trace, model, prompt, reference=reference, check=False, **quiet)
    calls = {"one forward pass": partial(model, prompt), "trace": graph}
    show("A graph of 30 nodes (target 15)", paired(calls, args.rounds))

    texts = tokens(256, 128 if args.size == "1b" else 8)
    rows, whole = list(texts.cpu()), model.model.layers

    def bare():
        model.model.layers = whole[: middle + 1]
        for part in texts.split(16):
            model.model(part)
        model.model.layers = whole

    extract = partial(lch.extract, model, rows, Span.mlp(middle), folder, overwrite=True, **quiet)
    show(
        "Extraction (target 1.11, a rate of 0.9)",
        paired({"a bare pass": bare, "extract": extract}, min(3, args.rounds)),
    )


def run(args):
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        ratios(args, folder)
    if args.test_seconds:
        torch.cuda.empty_cache()
        workers = ["-n", str(min(12, os.cpu_count())), "--dist", "loadfile"]
        settings = {"LCH_TEST_DEVICE": args.device, "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
        command = [sys.executable, "-m", "pytest", "-q", "--tb=line", "-m", "not hub", *workers]
        done = subprocess.run(
            command, cwd=Path(__file__).parent.parent, env=os.environ | settings, timeout=args.test_seconds
        )
        sys.exit(done.returncode)
