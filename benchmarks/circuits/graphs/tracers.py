"""Timing `trace` in this version of the package or in another. So lch_lens is imported only inside the functions."""

import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path

import torch
import transformers


@cache
def plain_model(name, device, dtype, **kwargs):
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(name, **kwargs)
    return model.to(device, getattr(torch, dtype)).eval()


def other_version(folder):
    """Return an executor of one process, which has the lch_lens in `folder`."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _import_package, (folder.resolve(),))


def _import_package(folder):
    sys.path.insert(0, str(folder))
    import lch_lens

    if Path(lch_lens.__file__).parents[1] != folder:
        raise ImportError(f"lch_lens came from {lch_lens.__file__}, and not from {folder}.")


@cache
def _warm_up(model):
    """Draw a small graph, so that no later one is timed with the work of a first call."""
    from lch_lens import circuits

    circuits.trace(model, "One small step", size=3, reference=["The cat sat"], progress=False)


def time_trace(model_arguments, prompt, texts):
    """Return a graph's CPU seconds. The reference is made beforehand from `texts`, or if None by the timed call."""
    from lch_lens import circuits

    model = plain_model(*model_arguments)
    _warm_up(model)
    reference = None if texts is None else circuits.Reference.of(model, texts, progress=False)
    start = time.process_time()
    circuits.trace(model, prompt, reference=reference, progress=False)
    return time.process_time() - start
