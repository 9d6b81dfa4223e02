"""Loading a benchmark's model, measuring time and memory, and printing tables."""

import multiprocessing
import os
import platform
import time
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from itertools import accumulate
from pathlib import Path

import pandas as pd
import torch
from torch.profiler import ProfilerActivity, profile

from lch_lens.models.pretrained.loading import load_model

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Otherwise the profiler announces each start and stop.


def describe_machine(device):
    """Return a line that names the hardware, and the versions of torch and transformer-lens."""
    cores = f"{torch.get_num_threads()} of {os.cpu_count()} {platform.machine()} cores"
    hardware = torch.cuda.get_device_name(device) if "cuda" in device else cores
    return f"{hardware}, torch {version('torch')}, transformer-lens {version('transformer-lens')}"


def model_of(args, name=None):
    """Load the named model, or else `--model`, on the command line's device and in its dtype."""
    return load_model(name or args.model, device=args.device, dtype=args.dtype)


def time_call(function, clock=time.perf_counter):
    """Return a call's result and its seconds, which include the work that it queued on a GPU."""
    wait_for_gpu = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    wait_for_gpu()
    start = clock()
    result = function()
    wait_for_gpu()
    return result, clock() - start


def compare_costs(calls, rounds, *, memory=False, clock=time.perf_counter):
    """Return a table of each named call's median time, its ratio to the first call's, and optionally its peak memory.

    The calls take turns, in alternating order, so that a drift in the machine's speed affects them all alike.
    """
    seconds_by_round = []
    for index in range(rounds + 1):
        order = list(calls) if index % 2 else reversed(calls)
        seconds_by_round.append({name: time_call(calls[name], clock)[1] for name in order})
    seconds = pd.DataFrame(seconds_by_round[1:])[list(calls)]  # The first round only warms up.
    ratios = seconds.div(seconds.iloc[:, 0], axis=0)
    table = pd.DataFrame({"ms": 1000 * seconds.median(), "ratio": ratios.median()})
    table["quartile 1"] = ratios.quantile(0.25)
    table["quartile 3"] = ratios.quantile(0.75)
    if memory:
        table["peak MB"] = [peak_bytes(call) / 1e6 for call in calls.values()]
    return table


def with_token_rates(costs, n_tokens):
    """Return a table from `compare_costs` with each call's tokens per second, and that rate over the first call's."""
    return costs.assign(**{"tokens/s": 1000 * n_tokens / costs["ms"], "rate": 1 / costs["ratio"]})


def peak_bytes(function):
    """Return the most tensor memory that a call held at once, beyond what was held before it."""
    if torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        function()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        function()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(accumulate(event.nbytes() for event in events))  # Freeing memory counts as negative bytes.


def process_peak_mb():
    """Return this process's peak memory in MB, on Linux. `getrusage` would include its parent's peak."""
    status = Path("/proc/self/status").read_text()
    kibibytes = int(status.split("VmHWM:")[1].split()[0])
    return kibibytes * 1024 / 1e6


def call_in_new_process(function, *args):
    """Return a call's result from a fresh process, where `process_peak_mb` counts no earlier work."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def show(title, table):
    """Print a table under its title, to three decimal places."""
    print(f"\n{title}\n{table.to_string(float_format='{:.3f}'.format)}", flush=True)
