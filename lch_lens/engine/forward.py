"""The one way to run a pass: `run(anatomy, batch, reads, edits)`; or `following`, where the user makes the call.

A `ForwardPass` owns all the state of a pass: its thread, its input and padding, its autograd graph, when it may stop,
and the checks whose flags are still on the device.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, partial
from typing import Any, NoReturn, Protocol, TypeVar

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from lch_lens.engine.batch import Batch
from lch_lens.engine.edits import Edit
from lch_lens.engine.modes import uncompiled
from lch_lens.engine.positions import TokenLayout, laid_out
from lch_lens.engine.span_graph import Graph
from lch_lens.engine.taps import Hook, Stage, put_in_order, tap
from lch_lens.engine.threads import acts_here, refuse_if_still_running
from lch_lens.errors import CentroidError, SpanError
from lch_lens.models.anatomy import Anatomy
from lch_lens.models.call_checks import check_deterministic
from lch_lens.models.kv_cache import is_kv_cache, mapped
from lch_lens.models.model_input import Entry, ModelInput, TokenMask
from lch_lens.models.parts.sites import Site
from lch_lens.models.parts.weights import offload_again

Key = TypeVar("Key", bound=Hashable)
Visit = Callable[[Site, Tensor], Tensor | None]
_OPEN: list[ForwardPass] = []
"""Those of every block that is open, outermost first."""


class _Stop(Exception):
    """Ends a forward pass that has given all that was asked of it."""


class Read(Protocol):
    """Something that is wanted of a pass, as data."""

    def reader(self, forward: ForwardPass, key: Any) -> Reader:
        """Tap the model, and return what follows this read through each pass."""


class PassEdit(Protocol):
    """An edit that joins several sites."""

    def install(self, forward: ForwardPass) -> None:
        """Tap the model."""


class Reader:
    """The state of one read."""

    def __init__(self, forward: ForwardPass, key: Any, sites: Sequence[Site], *, optional: bool = False) -> None:
        self.forward, self.key, self.sites = forward, key, sites
        self.optional = optional
        """Whether a pass may leave it out altogether."""
        self.started = False

    def begin_pass(self) -> None:
        """Prepare for a pass."""

    def reset(self) -> None:
        """Forget the last pass, and let go of its tensors."""
        self.started = False

    def unfinished(self) -> SpanError:
        """Return the error for a pass that ended before this read did."""
        return never_reached(self.sites[0])


def never_reached(site: Site) -> SpanError:
    """Return the error for a site that a pass didn't use."""
    return SpanError(f"The forward pass never reached {site.name!r}. Choose a point that this model uses.")


def raising(error: Callable[[], Exception]) -> Callable[[], NoReturn]:
    """Return a check, for `ForwardPass.later`, that always fails."""

    def check() -> NoReturn:
        raise error()

    return check


def may_be_set(flag: Bool[Tensor, ""]) -> bool:
    """Return the flag if reading it takes no wait, and else True."""
    return not flag.is_cpu or bool(flag)


class ForwardPass:
    """The latest pass of one model in one thread, or in any."""

    def __init__(self, anatomy: Anatomy, stack: ExitStack, *, every_thread: bool) -> None:
        self.anatomy, self.stack, self._every_thread = anatomy, stack, every_thread
        self._enclosing = enclosing = _open_on(anatomy)
        self._thread = threading.current_thread()
        """That of the latest pass."""
        # Blocks that are nested see the same passes, so one's span may be open while the other's closes.
        self.graph: Graph = enclosing[0].graph if enclosing else Graph()
        self.graph.guard(stack)
        self.is_nested = any(forward.readers for forward in enclosing)
        """Whether an outer block reads this pass too."""
        self.results: dict[Any, Any] = {}
        """What has been read, in the order in which the pass reached it."""
        self.readers: list[Reader] = []
        self.input = ModelInput()
        self.passes = 0
        self.text_lengths: Sequence[int] | None = None
        self.is_ours = False
        """Whether lch_lens makes the call, so that the model stays as it is from the taps to the pass."""
        self.stops_early = False
        self.caching_from: int | None = None
        """The hooks registered from this id until the pass begins are known only to cache."""
        self.caching: Container[int] = ()
        self.record: Any = None
        """What is told as each pass begins, gives a result and ends."""
        self.caches: list[Any] = []
        """The key-value caches that this pass was given or returned."""
        self.shared: dict[type, Any] = {}
        """What several readers have one of between them."""
        self._pending: list[tuple[Tensor, Callable[[], Any]]] = []
        self._unapplied: list[Site] = []
        self._positions: dict[tuple[int, torch.device], Tensor] = {}
        self._tapped_inputs: list[nn.Module] = []
        self.edits: Sequence[Edit | PassEdit] = ()
        self.notes: dict[Hashable, Any] = enclosing[0].notes if enclosing else {}
        """What edits leave for the edits and reads that follow them in this pass, in any of the nested blocks."""
        self.on_begin: list[Callable[[], None]] = []
        """What is called as each pass begins."""

    # ---- What readers use

    @cached_property
    def token_mask(self) -> TokenMask | None:
        """Which positions aren't padding; None if the pass has neither tokens nor a mask."""
        return self.anatomy.token_mask(self.input, self.text_lengths)

    def positions(self, length: int) -> Int[np.ndarray, "#batch pos"]:
        """Return each token's place among its example's real ones, those in a key-value cache included."""
        given, mask = self.input, self.token_mask
        if isinstance(given.mask, Tensor) and given.mask.shape[-1] > length:
            return (given.mask != 0).cpu().numpy().cumsum(axis=1)[:, -length:] - 1
        return given.n_past + (np.arange(length)[None] if mask is None else mask.cumsum(axis=1) - 1)

    def positions_of(self, tensor: Tensor, layout: TokenLayout) -> Int[Tensor, "#batch pos"]:
        """Return them on a tensor's device, where they are put once in a pass."""
        if (key := (layout.length(tensor), tensor.device)) not in self._positions:
            self._positions[key] = torch.from_numpy(self.positions(key[0])).to(tensor.device)
        return self._positions[key]

    def laid_out(self, site: Site, raw: Tensor) -> tuple[Tensor, TokenLayout]:
        """Return a site's tensor as users see it, examples first, and its layout."""
        mask = self.token_mask
        if self.anatomy.follows_tokens(site) or self.input.is_echoed:
            return laid_out(site, raw, mask)
        tensor, layout = laid_out(site, raw, None)
        is_known = site.tokenwise or site.module is self.anatomy.root or self.anatomy.is_residual(site)
        if mask is not None and not (is_known or mask.all()) and mask.shape[1] in tensor.shape[1:-1]:
            raise SpanError(
                f"The tensor at {site.name!r} may follow the input's padded tokens, as a decoder's keys for them do. "
                "Pass one example at a time."
            )
        return tensor, layout

    @property
    def open_blocks(self) -> list[ForwardPass]:
        """Those that follow this model's passes in this thread, outermost first. This is one of them."""
        return _open_on(self.anatomy)

    def tap(self, site: Site, visit: Visit, *, edits: bool = False, stage: Stage | None = None) -> None:
        """Call `visit` at a site in each pass. A tensor that it returns takes the place of the one there."""

        def visit_if(is_for_floats: bool, tapped: Site, tensor: Tensor) -> Tensor | None:
            is_floats = self.input.main is not None and self.input.main.is_floating_point()
            self._require_own_pass()
            new = visit(tapped, tensor) if site.for_floats is None or is_floats == is_for_floats else None
            self._require_own_pass()
            return new

        if site.branch_of is not None:
            visit = self._on_the_whole_tensor(*site.branch_of, visit)
        for tapped in filter(None, (site.for_floats, site)):
            visitor = partial(visit_if, tapped is not site, tapped)
            tap(self.stack, tapped, visitor, stage=stage, edits=edits, every_thread=self._every_thread)
            if tapped.side == "input":
                self._tapped_inputs.append(tapped.module)

    def before_call(self, module: nn.Module, visit: Callable[..., Any]) -> None:
        """Call `visit` with a module and its final arguments, whenever a pass is about to call that."""
        hook = Hook(visit, stage=Stage.LAST, edits=True, every_thread=self._every_thread)
        self.stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
        self._tapped_inputs.append(module)

    def _require_own_pass(self) -> None:
        if self._thread is not threading.current_thread():
            raise CentroidError(
                "Two threads are running this model at once, inside a block that edits its passes, and that block "
                "follows one pass at a time. Let each pass finish before the next begins, or batch the inputs."
            )

    def _on_the_whole_tensor(self, block: Site, whole: Site, visit: Visit) -> Visit:
        """A bridge's `hook_resid_mid` is only the next norm's input, so a tensor put there misses the skip connection.
        Writing it into the tensor that the norm was given reaches both."""
        given: list[Tensor] = []

        def keep(tensor: Tensor) -> None:
            self.graph.close()
            given.append(tensor)

        def in_place(site: Site, branch: Tensor) -> Tensor | None:
            if (tensor := given.pop()).data_ptr() != branch.data_ptr():
                raise SpanError(
                    f"A hook replaced the tensor at {site.name!r}, but on a bridge the skip connection keeps "
                    "the old one, so the span has no single start. Edit that tensor in place instead."
                )
            return None if (new := visit(site, tensor.clone())) is None else tensor.copy_(new)

        tap_here = partial(tap, self.stack, every_thread=self._every_thread)
        tap_here(block, lambda _: self.graph.open())  # A view made without gradients could never be given any.
        tap_here(whole, keep, stage=Stage.BEFORE_HOOKS)
        return in_place

    def later(self, flag: Bool[Tensor, ""], check: Callable[[], Any]) -> None:
        """Run `check` before any result is used, if the flag is set. Reading it now would wait for the device."""
        self._pending.append((flag, check))

    def settle(self) -> None:
        """Read all the flags at once, and run their checks."""
        pending, self._pending = self._pending, []
        flags = torch.stack([flag.to(pending[0][0].device) for flag, _ in pending]).tolist() if pending else []
        for is_set, (_, check) in zip(flags, pending, strict=True):
            if is_set:
                check()

    def deliver(self, key: Any, result: Any) -> None:
        """Keep a result, and stop the pass if it was the last."""
        self.results[key] = result
        if self._is_done and not self.is_ours:
            self.settle()
        if self.record is not None:
            self.record.add(self, key)
        if not any(site.settled_by for reader in self.readers for site in reader.sites):
            self._stop_if_done()

    # ---- From pass to pass

    @property
    def _is_done(self) -> bool:
        wanted = [reader for reader in self.readers if not reader.optional] or self.readers
        return all(reader.key in self.results for reader in wanted)

    def _stop_if_done(self, *_: Any) -> None:
        if self.stops_early and all(forward._is_done for forward in (self, *self._enclosing)):
            raise _Stop

    def _install(self, reads: Mapping[Any, Read], edits: Sequence[Edit | PassEdit], *, entries: bool) -> None:
        root, enter = self.anatomy.root, self.stack.enter_context
        hook = partial(Hook, every_thread=self._every_thread)
        for module, entry in self.anatomy.entries() if entries else []:
            enter(module.register_forward_pre_hook(hook(partial(self._enter, entry)), with_kwargs=True, prepend=True))
        enter(root.register_forward_pre_hook(hook(self._before_root), with_kwargs=True))
        for module in self.anatomy.unknown_quantised:
            enter(module.register_forward_hook(hook(self.graph.require_gradient), prepend=True))
        self.edits = edits
        self._unapplied = [edit.site for edit in edits if isinstance(edit, Edit)]
        early = {key: read for key, read in reads.items() if getattr(read, "before_edits", False)}
        self.readers += [read.reader(self, key) for key, read in early.items()]
        for edit in edits:
            if isinstance(edit, Edit):
                self.tap(edit.site, partial(self.edited, edit), edits=True)
            else:
                edit.install(self)
        self.readers += [read.reader(self, key) for key, read in reads.items() if key not in early]
        for module in filter(None, (site.settled_by for reader in self.readers for site in reader.sites)):
            enter(module.register_forward_hook(hook(self._stop_if_done)))
        enter(root.register_forward_hook(hook(self._after_root), with_kwargs=True))

    def _enter(self, entry: Entry, _: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        given, begins = entry(self.input, args, kwargs)
        if begins:
            self._thread = threading.current_thread()
        self._require_own_pass()
        if given.mask is not self.input.mask or begins:
            self._positions = {}
            vars(self).pop("token_mask", None)
        self.input = given
        if begins:
            self._begin()
        self.caches += [given.cache] * (given.cache is not None)
        if given.next_block != 0:  # Until its first block, a HookedTransformer hasn't shown its mask.
            with suppress(CentroidError):  # It is raised again if the mask is needed.
                self.token_mask  # noqa: B018  (Read now, while nothing is queued on the device.)

    def _begin(self) -> None:
        self.settle()
        check_deterministic(self.anatomy.modules)
        if not any(self in forward._enclosing for forward in _open_here()):  # The innermost is entered first.
            self.graph.reset()
            self.notes.clear()
        for module in self._tapped_inputs:
            put_in_order(module._forward_pre_hooks)  # The user may have added hooks since.
        for callback in self.on_begin:
            callback()
        self._release_caches()
        if self.caching_from is not None:
            self.caching = range(self.caching_from, RemovableHandle.next_id)
        self.passes += 1
        self.results.clear()
        if self.record is not None:
            self.record.begin(self)
        for reader in self.readers:
            reader.reset()
            reader.begin_pass()

    def _before_root(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Copy the inputs that were made in inference mode, which a graph can't save."""

        def normal(value: Any) -> Any:
            return value.clone() if isinstance(value, Tensor) and value.is_inference() else value

        if torch.is_inference_mode_enabled():
            return None
        return tuple(map(normal, args)), {key: normal(value) for key, value in kwargs.items()}

    def _after_root(self, _: nn.Module, __: Any, kwargs: Mapping[str, Any], output: Any) -> Any:
        if not self.is_ours:
            self.settle()
        output = self.graph.strip(output)
        self.caches += filter(
            is_kv_cache, [*kwargs.values(), *(output.values() if isinstance(output, Mapping) else ())]
        )
        self.graph.strip(self.caches)
        if self.record is not None:
            self.record.end(self)
        return output

    def _release_caches(self) -> None:
        self.graph.strip(self.caches)
        self.caches = []

    def edited(self, edit: Edit, site: Site, raw: Tensor) -> Tensor:
        """Return a site's tensor as an edit leaves it."""
        if not raw.is_floating_point():
            raise SpanError(f"{site.name!r} holds integers, which can't be moved. Start after the embedding.")
        if edit.requires_grad:
            self.graph.open()
        tensor, layout = self.laid_out(site, raw)
        if tensor.shape != raw.shape and not site.tokenwise and tensor.data_ptr() != raw.data_ptr():
            raise SpanError(f"The tensor at {site.name!r} can't be moved. Start the span at a block or an MLP.")
        self._unapplied = [other for other in self._unapplied if other is not edit.site]
        return edit.applied(tensor, layout, partial(self.positions_of, tensor, layout)).reshape(raw.shape)

    def _finish(self) -> None:
        self.settle()
        if self.readers and (self.passes or self.is_ours or any(reader.started for reader in self.readers)):
            missing = [r for r in self.readers if r.key not in self.results and (r.started or not r.optional)]
            if missing or not self.results:
                raise (missing or self.readers)[0].unfinished()

    def _dismantle(self) -> None:
        """Free every tensor and break every cycle, so that nothing waits for the garbage collector."""
        _OPEN.remove(self)
        for reader in self.readers:
            reader.reset()
        self.readers, self._pending, self.input = [], [], ModelInput()
        self._release_caches()
        self.shared.clear()
        self.notes.clear()
        self.edits, self.on_begin = (), []
        self._positions = {}
        self.graph.detach_kept(self.anatomy.modules)
        offload_again(self.anatomy.modules)


def _open_here() -> list[ForwardPass]:
    return [each for each in list(_OPEN) if acts_here(None if each._every_thread else each._thread.ident)]


def _open_on(anatomy: Anatomy) -> list[ForwardPass]:
    return [forward for forward in _open_here() if forward.anatomy.root is anatomy.root]


def notes_of(anatomy: Anatomy) -> Mapping[Hashable, Any]:
    """Return the `notes` of the pass that a model is making in this thread."""
    return next((forward.notes for forward in _open_on(anatomy)), {})


@contextmanager
def following(
    anatomy: Anatomy,
    reads: Mapping[Any, Read],
    edits: Sequence[Edit | PassEdit] = (),
    *,
    entries: bool = True,
    every_thread: bool = False,
) -> Iterator[ForwardPass]:
    """Read and edit every pass that this thread makes within the block. Reads see what the edits left.

    Args:
        every_thread: Follow other threads' passes too, as streaming makes them, one at a time.
    """
    earlier = set(threading.enumerate()) if every_thread else set()
    with ExitStack() as stack:
        stack.enter_context(uncompiled())
        _OPEN.append(forward := ForwardPass(anatomy, stack, every_thread=every_thread))
        stack.callback(forward._dismantle)
        forward._install(reads, edits, entries=entries)
        yield forward
        if every_thread:
            started = {thread for thread in threading.enumerate() if thread.is_alive() and not thread.daemon} - earlier
            refuse_if_still_running({*started, forward._thread} - {threading.current_thread()}, anatomy)
        forward._finish()


def run(
    anatomy: Anatomy,
    batch: Batch,
    reads: Mapping[Key, Read],
    edits: Sequence[Edit | PassEdit] = (),
    *,
    call: Callable[[Batch], Any] | None = None,
    fills_cache: bool = False,
) -> dict[Key, Any]:
    """Run one pass with the edits, no further than the reads need, and return what was read.

    The pass gets a copy of any key-value cache, so the user's stays as it was.

    Args:
        call: What to call in place of the whole model, on a batch without padding.
        fills_cache: Give the pass the cache itself.
    """
    with following(anatomy, reads, edits, entries=call is None) as forward, torch.no_grad():
        forward.is_ours = forward.stops_early = True
        forward.text_lengths = batch.text_lengths
        with suppress(_Stop):
            if call is None:
                anatomy.call(
                    _with_own_caches(batch.input), batch.kwargs if fills_cache else _with_own_caches(batch.kwargs)
                )
            else:
                forward.input = ModelInput(batch.input, torch.ones(batch.input.shape[:2], device="cpu"))
                forward._begin()
                call(batch)
    if forward._unapplied:
        raise never_reached(forward._unapplied[0])
    return forward.results


def _with_own_caches(arguments: Any) -> Any:
    if not isinstance(arguments, Mapping):
        return arguments
    return {name: mapped(value, torch.clone) if is_kv_cache(value) else value for name, value in arguments.items()}
