"""WikiText cut into windows of tokens, and what three MLPs read, write and have as centroids there."""

from typing import NamedTuple

import torch

import lch_lens as lch

LAYERS = (0, 2, 4)
WINDOW = 64
"""The tokens of text in a window. BOS comes before them."""
WINDOWS_PER_PASS = 16
WINDOWS_PER_FILE = 128
_HOOKS = {"inputs": "hook_in", "outputs": "hook_out"}


class Splits(NamedTuple):
    """Windows from three separate stretches of the text, each `[window, 1 + WINDOW]` and shuffled."""

    train: torch.Tensor
    tuning: torch.Tensor
    test: torch.Tensor


def split_prose(model, folder):
    """Return the first 75% of WikiText's validation and test articles, the next 5%, and the last 20%."""
    text = "".join((folder / name).read_text(encoding="utf-8") for name in ("valid.txt", "test.txt"))
    tokens = torch.tensor(model.tokenizer.encode(text, add_special_tokens=False, verbose=False))
    windows = tokens.unfold(0, WINDOW, WINDOW)
    windows = torch.nn.functional.pad(windows, (1, 0), value=model.tokenizer.bos_token_id)
    stretches = windows.tensor_split([int(0.75 * len(windows)), int(0.8 * len(windows))])
    generator = torch.Generator().manual_seed(0)
    return Splits(*(stretch[torch.randperm(len(stretch), generator=generator)] for stretch in stretches))


def cached(file, compute):
    """Return the tensors in a file, which are computed and saved first if it is missing."""
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        unfinished = file.with_suffix(".part")
        torch.save(compute(), unfinished)
        unfinished.rename(file)
    return torch.load(file, weights_only=True, mmap=True)


@torch.no_grad()
def read_mlps(model, tokens, hooks=_HOOKS):
    """Return the MLPs' centroids and their tensors at `hooks`, by layer and name, from a pass that stops after them."""
    names = {(layer, name): f"blocks.{layer}.mlp.{hook}" for layer in LAYERS for name, hook in hooks.items()}
    spans = [lch.Span.mlp(layer) for layer in LAYERS]
    _, cache, centroids = lch.run_with_centroid_cache(
        model, tokens, spans, names_filter=list(names.values()), stop_at_layer=max(LAYERS) + 1
    )
    tensors = {key: cache[hook] for key, hook in names.items()}
    return tensors | {(layer, "centroids"): centroids["mlp", layer] for layer in LAYERS}


def _rows_after_bos(model, windows):
    """Return `read_mlps` with a row for each token but BOS, in half precision."""
    passes = [read_mlps(model, batch) for batch in windows.split(WINDOWS_PER_PASS)]
    return {key: torch.cat([tensors[key][:, 1:].half().cpu() for tensors in passes]).flatten(0, 1) for key in passes[0]}


def layer_rows(model, windows, layer, folder):
    """Return one MLP's "inputs", "outputs" and "centroids". The first call saves those of every layer in `folder`."""
    files = [
        cached(folder / f"{index}-{len(part)}.pt", lambda part=part: _rows_after_bos(model, part))
        for index, part in enumerate(windows.split(WINDOWS_PER_FILE))
    ]
    return {name: torch.cat([file[layer, name] for file in files]) for name in (*_HOOKS, "centroids")}
