"""The one way of timing, and of measuring memory."""

import os
import platform
import time
from importlib.metadata import version
from itertools import accumulate
from pathlib import Path

import pandas as pd
import torch
from torch.profiler import ProfilerActivity, profile

from lch_lens.models.pretrained.loading import load_model

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler announces each start and stop.


def process_peak():
    """Return this process's peak memory in MB, on Linux. `getrusage` would include that of the process that began
    it."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6


def machine(device):
    cores = f"{torch.get_num_threads()} of {os.cpu_count()} {platform.machine()} cores"
    hardware = torch.cuda.get_device_name(device) if "cuda" in device else cores
    return ", ".join([hardware, *(f"{name} {version(name)}" for name in ("torch", "transformer-lens"))])


def model_of(args, name=None):
    return load_model(name or args.model, device=args.device, dtype=args.dtype)


def timed(function, clock=time.perf_counter):
    """Return a call's result and its seconds, the GPU's work included."""
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    wait()
    start = clock()
    result = function()
    wait()
    return result, clock() - start


def paired(calls, rounds, *, memory=False, clock=time.perf_counter):
    """Time each call against the first. They take turns, in alternating order, after one round of warming up."""
    times = []
    for index in range(rounds + 1):
        order = list(calls) if index % 2 else list(calls)[::-1]
        times.append({name: timed(calls[name], clock)[1] for name in order})
    times = pd.DataFrame(times[1:])[list(calls)]
    ratios = times.div(times.iloc[:, 0], axis=0)
    table = {"ms": 1000 * times.median(), "ratio": ratios.median()}
    table |= {"quartile 1": ratios.quantile(0.25), "quartile 3": ratios.quantile(0.75)}
    if memory:
        table["peak MB"] = pd.Series({name: peak_bytes(call) / 1e6 for name, call in calls.items()})
    return pd.DataFrame(table)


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
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def show(title, table):
    print(f"\n{title}\n{table.to_string(float_format='{:.3f}'.format)}", flush=True)
