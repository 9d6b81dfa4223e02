"""What a read, an edit of several sites and a listener must provide to take part in a pass."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from lch_lens.errors import SpanError
from lch_lens.models.parts.sites import Site

if TYPE_CHECKING:
    from lch_lens.engine.forward import ForwardPass


class Read(Protocol):
    """A description of one result that is wanted from a pass. It holds no state, so it can serve many passes."""

    def reader(self, forward: ForwardPass, key: Hashable) -> Reader:
        """Add the taps that will deliver the result under `key`, and return the `Reader` that holds their state."""


class PassEdit(Protocol):
    """An edit that joins several sites, as rewiring edges or splicing in an SAE does, and so adds its own taps."""

    def install(self, forward: ForwardPass) -> None:
        """Add the taps that carry out the edit in every pass that `forward` follows."""


class PassListener(Protocol):
    """An object that is told how each pass proceeds, so that it can keep results over several passes."""

    def begin(self, forward: ForwardPass) -> None:
        """Be told that a pass begins, before it delivers any result."""

    def add(self, forward: ForwardPass, key: Any) -> None:
        """Be told that `forward.results[key]` has just been delivered, so as to keep it beyond this pass."""

    def end(self, forward: ForwardPass) -> None:
        """Be told that the model's call has returned, with its key-value caches in `forward.kv_caches`."""


class Reader:
    """The state of one read while passes run. A read that keeps no tensors between its taps uses this class as is."""

    def __init__(self, forward: ForwardPass, key: Hashable, sites: Sequence[Site], *, optional: bool = False) -> None:
        self.forward = forward
        self.key = key
        """The key of the result in `forward.results`."""
        self.sites = sites
        """The sites that the pass must reach for the read to finish."""
        self.optional = optional
        """Whether a pass may skip the read altogether, as one with `stop_at_layer` skips the later MLPs."""
        self.started = False
        """Whether this pass has reached the first of several sites. Even an optional read must then finish."""

    def begin_pass(self) -> None:
        """Prepare for a pass that is beginning. This is called after `reset`, and by default does nothing."""

    def reset(self) -> None:
        """Forget the last pass, and let go of its tensors."""
        self.started = False

    def unfinished_error(self) -> SpanError:
        """Return the error to raise if a pass ends without this read's result."""
        return never_reached_error(self.sites[0])


def never_reached_error(site: Site) -> SpanError:
    """Return the error for a site that was to be read or edited, but that the pass never came to."""
    return SpanError(f"The forward pass never reached {site.name!r}. Choose a point that this model uses.")
