"""The side of an anatomy that finds the sites at which a span starts and ends."""

from __future__ import annotations

import difflib
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from torch import nn

from lch_lens.errors import SpanError
from lch_lens.models.anatomy.model_layers import ModelLayers
from lch_lens.models.hook_inspection import is_hook_point
from lch_lens.models.parts.mlp import Mlp
from lch_lens.models.parts.sites import MODEL_OUTPUT, Side, Site
from lch_lens.spans import Span, counted_from_start

_N_SUGGESTIONS = 3
"""How many similar names an error offers for a name that the model lacks."""


@dataclass(frozen=True)
class Located:
    """A span, found on a model."""

    span: Span
    """The span, with any negative layer numbers counted from the first layer."""
    start: Site
    """The site of the tensor that the centroid is a gradient with respect to."""
    end: Site
    """The site of the tensor that is differentiated."""
    mlp: Mlp | None = None
    """For a `Span.mlp`, that MLP."""


class SpanLookup(ModelLayers):
    """Turns spans, hook names and module paths into sites."""

    def mlp_spans(self) -> list[Span]:
        """Return the span of every MLP, the default where a user names no span. Refuse a model that has none."""
        layers = self.mlp_layers()
        if not layers:
            raise SpanError(
                f"{type(self.model).__name__} has no MLP neurons that lch_lens can find. For centroids, "
                "name a span by hooks or module paths: Span('first.module', 'last.module')."
            )
        return [Span.mlp(layer) for layer in layers]

    def locate(self, span: Span) -> Located:
        """Return where a span starts and ends on this model, or raise a `SpanError`."""
        if not isinstance(span, Span):
            raise SpanError(f"{span!r} is not a Span. Write Span.mlp(6), Span.blocks(4, 8) or Span(start, end).")
        if span._kind is None:
            return self._locate_by_names(span)
        return self._locate_by_layers(span)

    def _locate_by_names(self, span: Span) -> Located:
        """Locate a `Span(start, end)`. An end that is left out is the model's input or its output."""
        start = self._input_site() if span.start is None else self._site_named(span.start, "input")
        end = self.output_site() if span.end is None else self._site_named(span.end, "output")
        return Located(span, start, end)

    def _locate_by_layers(self, span: Span) -> Located:
        """Locate a `Span.mlp`, a `Span.attn` or a `Span.blocks`."""
        if not self.n_layers:
            raise SpanError(
                f"{span} needs numbered layers, and lch_lens finds no single stack of them in "
                f"{type(self.model).__name__}. Name the span by module paths: Span('first.module', 'last.module')."
            )
        span = counted_from_start(span, self.n_layers)
        first_layer = span._layers[0]
        if span._kind == "mlp":
            if first_layer not in self.mlp_layers():
                raise SpanError(f"Layer {first_layer} of this model has no MLP. Use Span.attn or Span.blocks.")
            mlp = self.whole_mlp(first_layer)
            return Located(span, mlp.start, mlp.end, mlp)
        if span._kind == "attn":
            attention = self._attention_ends(first_layer)
            return Located(span, attention.start, attention.end)
        last_layer = span._layers[-1]
        return Located(span, self._block_ends(first_layer).start, self._block_ends(last_layer).end)

    @abstractmethod
    def _input_site(self) -> Site:
        """Return where a whole-model span starts: at the token embeddings, as tokens have no gradient, or at floats."""

    def output_site(self) -> Site:
        """Return the site of the logits, or of whatever else the model returns."""
        return Site(MODEL_OUTPUT, self.root)

    @cached_property
    def _modules_by_name(self) -> Mapping[str, nn.Module]:
        """Every module that a span can name, under each of its paths and each of TransformerLens's hook aliases."""
        by_path = dict(self.model.named_modules(remove_duplicate=False))
        del by_path[""]  # The model itself.
        return by_path | dict(getattr(self.model, "hook_dict", {}))

    def _site_named(self, name: str, side: Side) -> Site:
        """Return the site of a hook name, or of one side of a module path. Refuse an unknown name, with suggestions."""
        module = self._modules_by_name.get(name)
        if module is None:
            # A bridge's inner paths work too, but are too long to suggest.
            names = [other for other in self._modules_by_name if "_original_component" not in other]
            nearest = difflib.get_close_matches(name, names, n=_N_SUGGESTIONS, cutoff=0.3) or names[:_N_SUGGESTIONS]
            raise SpanError(
                f"This model has no hook or module named {name!r}. "
                f"The nearest names are {', '.join(map(repr, nearest))}."
            )
        # The name counts as well as the class, because SAELens puts an attached SAE in a hook point's place.
        is_named_as_hook = name.rpartition(".")[2].startswith("hook_")
        if is_hook_point(module) or is_named_as_hook:
            return self._hook_site(name, module)
        return self._module_site(name, module, side)

    def _hook_site(self, name: str, hook: nn.Module) -> Site:
        """Return the site of a hook point's output, with the shape in which TransformerLens shows it to hooks."""
        pos_dim = getattr(hook, "pos_dim", None)
        if pos_dim is None:
            # An attention pattern is [batch, head, query, key], and its positions are the queries.
            pos_dim = -2 if name.endswith(("hook_pattern", "hook_attn_scores")) else 1
        site = Site(name, hook, pos_dim=pos_dim)
        conversion = getattr(hook, "hook_conversion", None)
        return site if conversion is None else replace(site, view=conversion.convert)

    def _module_site(self, name: str, module: nn.Module, side: Side) -> Site:
        """Return the site of the input or the output of a module that is no hook point. Hosts add what they know."""
        return Site(name, module, side)
