"""From parsed flags to what the library takes: a model, data and keyword arguments."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING, Any

from lch_lens.cli.arguments import DefaultUnits
from lch_lens.errors import CentroidError

if TYPE_CHECKING:
    from torch import nn

    from lch_lens.data.example import Source
    from lch_lens.store import CentroidStore

_READING_FLAGS = ("column", "label_column", "split", "subset", "streaming", "limit", "encoding")
"""The flags that are arguments of `open_data`."""


def keywords(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    """Return the values of the named flags, to pass as the keyword arguments of the same names."""
    return {name: getattr(args, name) for name in names}


def batching_keywords(args: argparse.Namespace) -> dict[str, Any]:
    """Return `batch_size`, `max_tokens`, `prepend_bos` and `template_options` as keywords, if their flags are set."""
    values = {name: getattr(args, name, None) for name in ("batch_size", "max_tokens", "prepend_bos")}
    values["template_options"] = dict(getattr(args, "template_option", None) or ()) or None
    return {name: value for name, value in values.items() if value is not None}


def model_of(args: argparse.Namespace) -> nn.Module:
    """Load the model that the flags name, and put each --sae on its device. An SAE keeps its own dtype."""
    from lch_lens.models import anatomy_of
    from lch_lens.models.pretrained.loading import load_model

    saes = [named.opened for named in getattr(args, "sae", [])]  # A wrong name is met before the long wait.
    model = load_model(args.model, revision=args.revision, device=args.device, dtype=args.dtype)
    for sae in saes:
        sae.to(anatomy_of(model).activation_template.device)
    return model


def units_of(args: argparse.Namespace) -> list[Any]:
    """Return --units and --sae as the `units=` that Python takes.

    The SAEs take the place of the default units, but join any that the user names. A target's own SAE is left out, as
    none of its latents comes before the target.
    """
    saes = [named.opened for named in args.sae]
    if isinstance(args.target, int):
        saes = saes[:-1]
    is_default = isinstance(args.units, DefaultUnits)
    return saes if saes and is_default else [*args.units, *saes]


def target_of(args: argparse.Namespace) -> tuple[Any, ...] | None:
    """Return --target and --position as the `target=` that Python takes, or None."""
    from lch_lens.targets.direction import Direction

    if args.target is None:
        if args.position is not None:
            raise CentroidError("--position is the token at which a target is read. Add --target.")
        return None
    if isinstance(args.target, int):
        if not args.sae:
            raise CentroidError("A latent is one of an SAE's. Name that with --sae.")
        target = (args.sae[-1].opened, args.target)
    else:
        target = args.target if isinstance(args.target, tuple) else (Direction.load(args.target),)
    return target if args.position is None else (*target, args.position)


def data_of(args: argparse.Namespace, name: str, *, allow_empty: bool = False) -> Source:
    """Open a file, folder or dataset as --column, --limit and so on say. `allow_empty` lets it hold empty texts."""
    from lch_lens.data.sources import open_data

    return open_data(name, allow_empty=allow_empty, **keywords(args, *_READING_FLAGS))


def store_or_data_of(args: argparse.Namespace, name: str, *, allow_empty: bool = False) -> CentroidStore | Source:
    """Open `name` as a store of centroids if it is one, and otherwise as data."""
    from lch_lens.store.matching import as_store

    store = as_store(name)
    if store is None:
        return data_of(args, name, allow_empty=allow_empty)
    if any(keywords(args, *_READING_FLAGS).values()):
        raise CentroidError(f"{name} is a store, which is read whole. Leave out --limit, --column and the like.")
    return store
