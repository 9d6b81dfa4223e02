"""Each main call's peak memory and time on a long chat, beside a plain backward pass and the docs' formula."""

import ctypes
import gc
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path
from unittest import mock

import pandas as pd
import torch
import transformers

import lch_lens as lch
from benchmarks.common.measure import process_peak_mb, show, time_call
from benchmarks.common.memory_formulas import Sizes, docs_rows, predicted_bytes
from lch_lens import circuits

PLAIN = "a plain backward pass"
UNITS = ["heads", "neurons"]
REPORT = "The ferry left the harbour at dawn, and by noon its crew had counted forty whales off the northern cape. "
WARM_UP_TOKENS = 8
M_MMAP_THRESHOLD = -3
"""glibc's number for the size from which an allocation goes back to the system as soon as it is freed."""


def add_arguments(parser):
    """Add this benchmark's arguments to its command."""
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", help="a Llama with a chat template")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1000], help="the lengths of the chat")
    parser.add_argument("--calls", nargs="+", choices=CALLS, default=[PLAIN, "trace", "effects by position", "edges"])


def chat_tokens(tokenizer, n_tokens, first_word):
    """Return a chat of exactly `n_tokens`, as `[1, pos]`. Chats with other first words share almost no prefix."""
    messages = [
        {"role": "system", "content": f"{first_word} questions get short answers."},
        {"role": "user", "content": REPORT * (n_tokens // 10) + "What did the crew count?"},
    ]
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    tokens = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    n_first = n_tokens // 2
    return torch.tensor([tokens[:n_first] + tokens[n_first - n_tokens :]])


class Calls:
    """The calls that are measured, on one chat. Each takes few passes, as more would hold no more at once."""

    def __init__(self, model, tokenizer, n_tokens):
        self.model = model
        self.options = {"processor": tokenizer, "progress": False}
        self.chats = [chat_tokens(tokenizer, n_tokens, word) for word in ("All", "Some", "No", "Most")]
        self.chat = self.chats[0].to(model.device)
        self.answers = [tokenizer(word, add_special_tokens=False)["input_ids"][0] for word in ("The", "I")]
        self.task = circuits.Task(self.chats[0], self.chats[1], *self.answers)

    def plain_backward(self):
        """Take one last logit's gradient in the embeddings, with frozen weights, and no other logits or cache."""
        self.model.requires_grad_(False)
        embeddings = self.model.get_input_embeddings()(self.chat).requires_grad_()
        logits = self.model(inputs_embeds=embeddings, logits_to_keep=1, use_cache=False).logits
        logits[0, -1, self.answers[0]].backward()
        self.model.requires_grad_(True)  # The other calls get the model as it is loaded.

    @torch.no_grad()
    def cache(self):
        """Cache every MLP's centroids, and no activations."""
        lch.run_with_centroid_cache(self.model, self.chat, names_filter=lambda _: False)

    def sweep(self):
        """Score every neuron at the last token, over 256 samples."""
        lch.neuron_attribution(self.model, self.chat, **self.options)

    def extract(self):
        """Store the last MLP's centroids."""
        with tempfile.TemporaryDirectory() as folder:
            lch.extract(self.model, self.chat, lch.Span.mlp(-1), folder, **self.options)

    def effects(self, units, **options):
        """Take effects against the counterfactual, and their top rows."""
        circuits.effects(self.model, self.task, units, **options, **self.options).top(20)

    def find(self, *, by_position):
        """Find one unit on three pairs, one in each pass. It is cut to a few steps, since all hold the same."""
        task = circuits.Task(torch.cat(self.chats[:3]), torch.cat(self.chats[1:]), *self.answers)
        limits = {"_INTEGRATION_STEPS": 2, "_MOST_STEPS": 1, "_PAIRS_PER_STEP": 3, "_BYTES_KEPT": 0}
        with (
            mock.patch.multiple("lch_lens.circuits.fitting.fitter", **limits),
            mock.patch("lch_lens.circuits.measuring.integrated_gradients._CIRCUIT_MOST_STEPS", 0),
        ):
            options = {"goal": "keep", "held_out": 0, "batch_size": 1, **self.options}
            circuits.find(self.model, task, 1, UNITS, by_position=by_position, **options)

    def trace(self):
        """Make a graph of five units against a short reference, without its checks, which are forward passes."""
        reference = self.chats[1][:, :16]
        circuits.trace(self.model, self.chat[0], size=5, reference=reference, check=False, **self.options)


CALLS = {
    PLAIN: Calls.plain_backward,
    "the centroid cache": Calls.cache,
    "a sweep": Calls.sweep,
    "extraction": Calls.extract,
    "effects": partial(Calls.effects, units=UNITS, method="gradient"),
    "effects by position": partial(Calls.effects, units=UNITS, method="gradient", by_position=True),
    "path effects by position": partial(Calls.effects, units=UNITS, n_steps=2, by_position=True),
    "find": partial(Calls.find, by_position=False),
    "find by position": partial(Calls.find, by_position=True),
    "trace": Calls.trace,
    "edges": partial(Calls.effects, units="edges", method="gradient"),
}


def cost_of(call):
    """Return a call's seconds, and the most MB that it added at once: to the whole process, and to any GPU.

    On a CPU the seconds are the process's own, so that other work on the machine doesn't count. This needs Linux.
    """
    is_on_gpu = torch.cuda.is_initialized()
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # This resets the process's peak to its present size.
    before = process_peak_mb()
    if is_on_gpu:
        torch.cuda.reset_peak_memory_stats()
        before += torch.cuda.memory_allocated() / 1e6
    _, seconds = time_call(call, time.perf_counter if is_on_gpu else time.process_time)
    peak = process_peak_mb() + (torch.cuda.max_memory_allocated() / 1e6 if is_on_gpu else 0)
    return seconds, peak - before


def measure(model, tokenizer, n_tokens, names):
    """Return a table of each named call's cost on a chat of `n_tokens`, with its formula's value."""
    calls = Calls(model, tokenizer, n_tokens)
    rows = {}
    for name in names:
        seconds, megabytes = cost_of(partial(CALLS[name], calls))
        predicted = predicted_bytes(name, Sizes.of(model.config), n_tokens, model.dtype.itemsize)
        rows[name] = {"seconds": seconds, "MB": megabytes, "formula's MB": predicted / 1e6}
        print(f"{name}: {megabytes:,.0f} MB, {seconds:.1f} s", flush=True)
    table = pd.DataFrame(rows).T
    table["formula / measured"] = table["formula's MB"] / table["MB"]
    if PLAIN in rows:
        table["time / plain"] = table["seconds"] / rows[PLAIN]["seconds"]
        table["MB / plain"] = table["MB"] / rows[PLAIN]["MB"]
    return table


def run(args):
    """Print the calls' costs at each length, and how much they grew from the first length to the last."""
    warnings.simplefilter("ignore")
    # Otherwise freed tensors, and the holes that loading leaves, would stay in the process and count as memory in use.
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**16)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, attn_implementation="sdpa")
    model = model.to(args.device, getattr(torch, args.dtype)).eval()
    warm_up = Calls(model, tokenizer, WARM_UP_TOKENS)
    for name in args.calls:  # First uses import modules and check the model, which is no cost of a long chat.
        CALLS[name](warm_up)
    tables = [measure(model, tokenizer, n_tokens, args.calls) for n_tokens in args.tokens]
    for n_tokens, table in zip(args.tokens, tables, strict=True):
        show(f"{n_tokens:,} tokens", table)
    print("\nComputed, for one card of 80 GB", *docs_rows(), sep="\n")
    if len(tables) > 1:
        show(
            f"Growth from {args.tokens[0]:,} to {args.tokens[-1]:,} tokens", (tables[-1] / tables[0])[["seconds", "MB"]]
        )
