"""Adding the hooks of one `following` block, and keeping them to one thread's pass at a time."""

from __future__ import annotations

import threading
from collections.abc import Callable, Container
from contextlib import ExitStack
from functools import partial

from torch import Tensor, nn

from lch_lens.engine.state.branch_taps import visit_both_branches
from lch_lens.engine.state.pass_input import PassInput
from lch_lens.engine.state.span_graph import SpanGraph
from lch_lens.engine.taps import Hook, Stage, Visit, put_in_order, tap
from lch_lens.errors import CentroidError, SpanError
from lch_lens.models.anatomy import Anatomy
from lch_lens.models.parts.sites import Site


def bypassed_error(name: str) -> SpanError:
    """Return the error for a linear layer whose weights a pass uses without calling it, so that no hook there runs."""
    return SpanError(
        f"The pass didn't call {name!r}, so the heads there can't be read or edited. A fused kernel, such as "
        "mamba_ssm's, does that, above all in training mode. Call model.eval(), or load the model without such kernels."
    )


class PassTaps(PassInput):
    """The part of a `ForwardPass` by which reads and edits hook the model. Hooks end with its `with` block."""

    def __init__(self, anatomy: Anatomy, stack: ExitStack, graph: SpanGraph, *, every_thread: bool) -> None:
        super().__init__(anatomy)
        self.stack = stack
        """Closes when the `with` block ends. Anything that must be undone then is entered on it."""
        self.graph = graph
        """Turns gradients on for the parts of a pass that need them."""
        self.every_thread = every_thread
        """Whether the hooks act in every thread, and not only in the one that opened the `with` block."""
        self.thread = threading.current_thread()
        """The thread that began the latest pass."""
        self.around_visits: Callable[[Visit, Site, Tensor], Tensor | None] | None = None
        """If set, every tap's visit is made through this, which may show it another tensor than the model has."""
        self._tapped_sites: list[Site] = []
        self._modules_with_input_taps: list[nn.Module] = []

    def tap(self, site: Site, visit: Visit, *, edits: bool = False, stage: Stage | None = None) -> None:
        """Call `visit` with a site and its tensor in each pass. If it returns a tensor, the pass goes on with that one.

        Args:
            edits: Declare that `visit` changes values, so that shortcuts which assume the plain model aren't taken.
            stage: When to come among the site's hooks. Defaults to `Stage.EDITS` if `edits`, and else `Stage.READS`.
        """
        visit = partial(self._visit_through_wrapper, visit)
        if site.branch_of is not None:
            block_start, before_split = site.branch_of
            visit = visit_both_branches(
                visit, block_start, before_split, self.graph, self.stack, every_thread=self.every_thread
            )
        if site.required_by is not None:
            self._refuse_bypass(site, site.required_by)
        # The token embeddings have a stand-in for inputs that aren't tokens. Only the pass shows which one applies.
        candidates = [site] if site.for_floats is None else [site.for_floats, site]
        for candidate in candidates:
            visitor = partial(self._visit_if_applicable, visit, site, candidate)
            tap(self.stack, candidate, visitor, stage=stage, edits=edits, every_thread=self.every_thread)
            self._tapped_sites.append(candidate)
            if candidate.side == "input":
                self._modules_with_input_taps.append(candidate.module)

    def _refuse_bypass(self, site: Site, enclosing: nn.Module) -> None:
        """Refuse any call of `enclosing` that returns without having called the site's module, which is inside it."""
        was_reached = False

        def note(is_reached: bool, *_: object) -> None:
            nonlocal was_reached
            was_reached = is_reached

        def require_reached(*_: object) -> None:
            if not was_reached:
                raise bypassed_error(site.name)

        self.add_pre_hook(enclosing, partial(note, False))
        self.add_pre_hook(site.module, partial(note, True))
        self.add_forward_hook(enclosing, require_reached)

    def _visit_through_wrapper(self, visit: Visit, site: Site, tensor: Tensor) -> Tensor | None:
        """Call `visit`, through `around_visits` if that is set."""
        return visit(site, tensor) if self.around_visits is None else self.around_visits(visit, site, tensor)

    def _visit_if_applicable(self, visit: Visit, requested: Site, reached: Site, tensor: Tensor) -> Tensor | None:
        """Call `visit` if `reached` is the right site for this input: `for_floats` stands in if it isn't tokens."""
        self.refuse_overlapping_passes()
        input_is_floats = self.input.main is not None and self.input.main.is_floating_point()
        applicable = requested.for_floats if requested.for_floats is not None and input_is_floats else requested
        replacement = visit(reached, tensor) if reached is applicable else None
        self.refuse_overlapping_passes()  # Another thread may have begun a pass during the visit.
        return replacement

    def before_call(self, module: nn.Module, visit: Callable[..., object]) -> None:
        """Call `visit(module, args, kwargs)` after a module's other pre-hooks. It may return new `(args, kwargs)`."""
        hook = Hook(visit, stage=Stage.LAST, edits=True, every_thread=self.every_thread)
        self.stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
        self._modules_with_input_taps.append(module)

    def after_call(self, module: nn.Module, callback: Callable[[], None]) -> None:
        """Until the `with` block ends, call `callback()` whenever a module has returned or raised an error."""
        hook = Hook(lambda *_: callback(), every_thread=self.every_thread)
        self.stack.enter_context(module.register_forward_hook(hook, always_call=True))

    def add_pre_hook(self, module: nn.Module, function: Callable[..., object], *, prepend: bool = False) -> None:
        """Add `function(module, args, kwargs)` as a pre-hook that is known as ours, and so disables no shortcut."""
        hook = Hook(function, every_thread=self.every_thread)
        self.stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True, prepend=prepend))

    def add_forward_hook(
        self, module: nn.Module, function: Callable[..., object], *, prepend: bool = False, with_kwargs: bool = False
    ) -> None:
        """Add a forward hook that is known as ours, and so disables no shortcut. The options are torch's."""
        hook = Hook(function, every_thread=self.every_thread)
        self.stack.enter_context(module.register_forward_hook(hook, prepend=prepend, with_kwargs=with_kwargs))

    def reorder_input_hooks(self) -> None:
        """Put the taps on modules' inputs back in their stages, since the user may have added hooks after them."""
        for module in self._modules_with_input_taps:
            put_in_order(module._forward_pre_hooks)

    def refuse_overlapping_passes(self) -> None:
        """Refuse to go on if another thread has begun a pass since this thread did, and so has taken over the state."""
        if self.thread is not threading.current_thread():
            raise CentroidError(
                "Two threads are running this model at once, inside a block that edits its passes, and that block "
                "follows one pass at a time. Let each pass finish before the next begins, or batch the inputs."
            )

    def refuse_missed_taps(self, missed_modules: Container[nn.Module]) -> None:
        """Refuse a pass that was noticed only after a tapped module had run, as that tap didn't know the input."""
        for site in self._tapped_sites:
            if site.module in missed_modules:
                raise CentroidError(
                    f"The model was entered through forward(), where lch_lens sees a pass only after {site.name!r}. "
                    "Call model(...) itself, under `with model.hooks(...)` if you need hooks."
                )
