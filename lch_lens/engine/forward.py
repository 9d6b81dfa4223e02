"""Running a forward pass, with edits, and reading results from it. Every pass of the library goes through here.

There are two ways in:

    results = run(anatomy, batch, reads, edits)        # lch_lens calls the model, once.

    with following(anatomy, reads, edits) as forward:  # The user calls the model, any number of times.
        model.generate(...)

`reads` maps keys of the caller's choice to what is wanted, such as an `Activation`, the `Logits` or a `Centroid`.
`edits` says what is to change. `run` is a `following` block around one call, and a block goes through four steps:

1. **Install.** Each read and each edit adds *taps*, which are torch hooks at its sites. More hooks mark where a pass
   begins and ends.
2. **Begin.** As the model is called, its input is noted, and the state of the previous pass is cleared.
3. **Deliver.** The model runs its own code. Edits replace tensors, and each read puts its result in `forward.results`.
   Under `run`, the pass is cut short as soon as the last result is in.
4. **Finish.** As the block ends, the pending checks are run, and a read or a pass that didn't finish is refused. Then
   every hook comes off, also after an error.

These `with` blocks can be nested, as when centroids are computed inside a `knockout`. Each has its own `ForwardPass`,
and all of them follow the same calls of the model.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

import torch
from jaxtyping import Bool
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from lch_lens.engine.batch import Batch, with_copied_caches
from lch_lens.engine.edits import Edit
from lch_lens.engine.interfaces import PassEdit, PassListener, Read, Reader, never_reached_error
from lch_lens.engine.modes import copy_inference_inputs, uncompiled
from lch_lens.engine.state.pass_taps import PassTaps
from lch_lens.engine.state.pending_checks import Check, PendingChecks
from lch_lens.engine.state.span_graph import SpanGraph
from lch_lens.engine.state.threads import ThreadWatch
from lch_lens.engine.taps import VARYING_ENTRIES, Stage, acts_here, tap
from lch_lens.errors import SpanError
from lch_lens.models.anatomy import Anatomy
from lch_lens.models.call_checks import check_deterministic
from lch_lens.models.kv_cache import is_kv_cache
from lch_lens.models.model_input import Entry, ModelInput, PassMarkers
from lch_lens.models.parts.sites import Site
from lch_lens.models.parts.weights import offload_again

Key = TypeVar("Key", bound=Hashable)

_OPEN_BLOCKS: list[ForwardPass] = []
"""The `ForwardPass` of every open `with` block, on any model and in any thread, outermost first."""


def run(
    anatomy: Anatomy,
    batch: Batch,
    reads: Mapping[Key, Read],
    edits: Sequence[Edit | PassEdit] = (),
    *,
    call: Callable[[Batch], object] | None = None,
    fills_cache: bool = False,
) -> dict[Key, Any]:
    """Run one pass with the edits, no further than the reads need, and return each read's result under its key.

    Gradients are off, except inside a centroid's span and after an edit whose values need a gradient.

    Args:
        call: A function to call in place of the whole model, such as one that runs a few layers. The batch must then
            have no padding.
        fills_cache: Let the pass add to a key-value cache in `batch.kwargs`. By default the pass gets a copy, so that
            the caller's cache stays as it was.
    """
    with following(anatomy, reads, edits, detects_passes=call is None) as forward, torch.no_grad():
        forward.is_called_by_library = True
        forward.stops_early = True
        forward.text_lengths = batch.text_lengths
        with suppress(_AllResultsDelivered):
            if call is None:
                kwargs = batch.kwargs if fills_cache else anatomy.without_new_state(with_copied_caches(batch.kwargs))
                anatomy.call(with_copied_caches(batch.input), kwargs)
            else:
                forward._begin_unpadded_pass(batch.input)
                call(batch)
    if forward._sites_yet_to_edit:
        raise never_reached_error(forward._sites_yet_to_edit[0])
    return forward.results


@contextmanager
def following(
    anatomy: Anatomy,
    reads: Mapping[Any, Read],
    edits: Sequence[Edit | PassEdit] = (),
    *,
    detects_passes: bool = True,
    every_thread: bool = False,
) -> Iterator[ForwardPass]:
    """Edit and read every pass that this thread makes within the `with` block. Reads see what the edits left.

    Args:
        detects_passes: Hook the model to see when a pass begins. Only `run`, with a `call`, begins its pass by hand.
        every_thread: Follow other threads' passes too, one at a time, as streaming needs.
    """
    markers = anatomy.pass_markers() if detects_passes else PassMarkers([])
    with ExitStack() as stack:
        stack.enter_context(uncompiled())
        forward = ForwardPass(anatomy, stack, every_thread=every_thread)
        _OPEN_BLOCKS.append(forward)
        stack.callback(forward._dismantle)
        forward._install(markers, reads, edits)
        other_threads = ThreadWatch(anatomy, markers, stack) if every_thread else None

        yield forward

        if other_threads is not None:
            other_threads.refuse_running_threads(forward.thread)
            other_threads.note_latest_cache(forward.thread, forward.input.cache)
        forward.run_pending_checks()
        forward._refuse_unfinished_reads()
    if other_threads is not None:
        other_threads.refuse_paused_generation()


class _AllResultsDelivered(Exception):
    """Raised from a hook to end a pass early, once it has given every result. `run` catches it."""


class ForwardPass(PassTaps):
    """One `with` block's reads and edits, and the state of the latest pass that it followed.

    From its base classes it has the pass's `input`, its `token_mask` and `positions`, and `tap`, which adds a hook.
    """

    def __init__(self, anatomy: Anatomy, stack: ExitStack, *, every_thread: bool) -> None:
        self._outer_blocks = _open_blocks_on(anatomy)
        outermost = self._outer_blocks[0] if self._outer_blocks else None
        # Nested `with` blocks share a graph, as one's span may be open while another's closes in the same pass.
        graph = outermost.graph if outermost else SpanGraph()
        graph.restore_modes_on_exit(stack)
        super().__init__(anatomy, stack, graph, every_thread=every_thread)

        # What the opener of the block may set.
        self.is_called_by_library = False
        """Whether lch_lens makes the call. The user then can't change the model, or see a result, in mid-block."""
        self.stops_early = False
        """Whether a pass is cut short once every result is in."""
        self.listener: PassListener | None = None
        """An object to tell as each pass begins, delivers a result and ends."""
        self.first_caching_hook_id: int | None = None
        """If set, a promise that the hooks registered from this id until the pass begins only cache activations."""

        # What lasts as long as the block.
        self.readers: list[Reader] = []
        self.edits: Sequence[Edit | PassEdit] = ()
        self.on_begin: list[Callable[[], None]] = []
        """Functions to call as each pass begins, by which an edit clears its own state."""
        self.shared_helpers: dict[type, Any] = {}
        """Helpers of which all the block's readers share one, by their class."""
        self.is_nested = any(outer.readers for outer in self._outer_blocks)
        """Whether an outer block reads the same passes, and so needs them to be computed in full."""
        self.n_passes = 0
        """How many passes have begun."""
        self._sites_yet_to_edit: list[Site] = []

        # What belongs to the latest pass.
        self.results: dict[Any, Any] = {}
        """Each read's result under its key, in the order in which the pass delivered them."""
        self.notes: dict[Hashable, Any] = outermost.notes if outermost else {}
        """Values that an edit leaves for later edits and reads of the same pass. Nested blocks share them."""
        self.kv_caches: list[Any] = []
        """The key-value caches that the pass was given or returned."""
        self.caching_hook_ids: Container[int] = ()
        """The ids of the hooks that are known only to cache activations, and so to change nothing."""
        self._checks = PendingChecks()

    @property
    def open_blocks(self) -> list[ForwardPass]:
        """The open `with` blocks that follow this model's passes in this thread, outermost first, this one included."""
        return _open_blocks_on(self.anatomy)

    # ---- 1. Install

    def _install(self, markers: PassMarkers, reads: Mapping[Any, Read], edits: Sequence[Edit | PassEdit]) -> None:
        """Add all the `with` block's hooks: for the start of a pass, for the edits and reads, and for its end."""
        self._hook_start_of_pass(markers)
        # Taps of one stage fire in the order in which they were added, so a read of the unedited tensor goes first.
        early_reads = {key: read for key, read in reads.items() if getattr(read, "before_edits", False)}
        self.readers += [read.reader(self, key) for key, read in early_reads.items()]
        self._install_edits(edits)
        self.readers += [read.reader(self, key) for key, read in reads.items() if key not in early_reads]
        for module in self._modules_to_wait_for():
            self.add_forward_hook(module, lambda *_: self._stop_if_done())
        self.add_forward_hook(self.anatomy.root, self._end_pass, with_kwargs=True)

    def _hook_start_of_pass(self, markers: PassMarkers) -> None:
        """Add the hooks that see a pass begin, and those that make sure that it can be differentiated."""
        for module, entry in markers.entries:
            self.add_pre_hook(module, partial(self._at_entry, entry), prepend=True)
        for module, on_exit in markers.exits:
            self.after_call(module, on_exit)
        for site, observe in markers.observers:
            tap(self.stack, site, observe, stage=Stage.LAST, every_thread=self.every_thread)
        self.add_pre_hook(self.anatomy.root, copy_inference_inputs)
        for layer in self.anatomy.unknown_quantised:
            self.add_forward_hook(layer, self.graph.require_gradient, prepend=True)
        for runner, first_block in self.anatomy.block_runners:
            self.add_pre_hook(first_block, self.graph.require_recording)
            self.add_forward_hook(runner, self.graph.require_recording)

    def _install_edits(self, edits: Sequence[Edit | PassEdit]) -> None:
        """Tap the site of each plain `Edit`, and let each edit of several sites add its own taps."""
        self.edits = edits
        self._sites_yet_to_edit = [edit.site for edit in edits if isinstance(edit, Edit)]
        for edit in edits:
            if isinstance(edit, Edit):
                self.tap(edit.site, partial(self.apply_edit, edit), edits=True)
            else:
                edit.install(self)

    def _modules_to_wait_for(self) -> list[nn.Module]:
        """Return the modules that must return before the pass may stop, as each may call a read's site again.

        A site that runs twice makes a span ambiguous, and stopping after its first call would hide that.
        """
        sites = (site for reader in self.readers for site in reader.sites)
        return [site.settled_by for site in sites if site.settled_by]

    # ---- 2. Begin

    def _at_entry(self, entry: Entry, _: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        """As a pre-hook, learn the model's input from a module's arguments, and begin a pass if the call starts one."""
        update = entry(self.input, args, kwargs)
        if update is None:
            return
        model_input, begins_pass = update
        if begins_pass:
            self.thread = threading.current_thread()
            self.refuse_missed_taps(model_input.missed_modules)
            model_input = self._with_counted_past(model_input)
        self.refuse_overlapping_passes()
        if begins_pass or model_input.mask is not self.input.mask:
            self._forget_padding()
        self.input = model_input
        if begins_pass:
            self._begin_pass()
        if model_input.cache is not None:
            self.kv_caches.append(model_input.cache)
        is_mask_known = model_input.next_block != 0  # A HookedTransformer shows its mask only to its first layer.
        if is_mask_known:
            self._prefetch_token_mask()

    def _begin_unpadded_pass(self, input: Tensor) -> None:
        """Begin a pass by hand, for a call that runs only a part of the model, on an input without padding."""
        self.input = ModelInput(input, torch.ones(input.shape[:2], device="cpu"))
        self._begin_pass()

    def _begin_pass(self) -> None:
        """Run the previous pass's checks and clear its state, and tell the edits, the listener and the readers."""
        self.run_pending_checks()
        check_deterministic(self.anatomy.modules)
        if self._is_innermost():  # Its hook fires first, and what nested ones share must be cleared only once.
            self.graph.reset()
            self.notes.clear()
        self.reorder_input_hooks()
        for callback in self.on_begin:
            callback()
        self._release_kv_caches()
        if self.first_caching_hook_id is not None:
            self.caching_hook_ids = range(self.first_caching_hook_id, RemovableHandle.next_id)
        self.n_passes += 1
        self.results.clear()
        if self.listener is not None:
            self.listener.begin(self)
        for reader in self.readers:
            reader.reset()
            reader.begin_pass()

    def _is_innermost(self) -> bool:
        """Return whether no other `with` block is open inside this one. The innermost clears the state they share."""
        return not any(self in block._outer_blocks for block in _open_blocks_in_this_thread())

    # ---- 3. Deliver

    def apply_edit(self, edit: Edit, site: Site, raw: Tensor) -> Tensor:
        """Apply an edit to the tensor that a site's hook received, and return the result in the same shape."""
        if not raw.is_floating_point():
            raise SpanError(f"{site.name!r} holds integers, which can't be moved. Start after the embedding.")
        if edit.requires_grad:
            self.graph.open()
        tensor, layout = self.tensor_and_layout(site, raw)
        # Where users see something else than a reshaped view, such as a sum over heads, an edit can't be mapped back.
        is_reshaped_view = tensor.shape == raw.shape or site.tokenwise or tensor.data_ptr() == raw.data_ptr()
        if not is_reshaped_view:
            raise SpanError(f"The tensor at {site.name!r} can't be moved. Start the span at a block or an MLP.")
        self._sites_yet_to_edit = [other for other in self._sites_yet_to_edit if other is not edit.site]
        positions = partial(self.positions_of, tensor, layout)
        edited = edit.apply(tensor, layout, positions).reshape(raw.shape)
        if site.derived is not None and edited.requires_grad:
            varies = edit.varying_entries(tensor, layout, positions)
            if varies is not None:
                VARYING_ENTRIES[edited] = varies.expand_as(tensor).reshape(raw.shape)
        return edited

    def check_later(self, flag: Bool[Tensor, ""], check: Check) -> None:
        """Run `check` if `flag` is set, before any result is used. Reading the flag now would wait for the device."""
        self._checks.add(flag, check)

    def run_pending_checks(self) -> None:
        """Run the checks that have been put off so far, with one wait for the device."""
        self._checks.run()

    def deliver(self, key: Hashable, result: object) -> None:
        """Store a read's result. Under `run`, the last one may end the pass, by an exception that `run` catches."""
        self.results[key] = result
        if self._has_all_results() and not self.is_called_by_library:
            self.run_pending_checks()  # The user may look at the results before the `with` block ends.
        if self.listener is not None:
            self.listener.add(self, key)
        if not self._modules_to_wait_for():
            self._stop_if_done()

    @property
    def next_result_ends_pass(self) -> bool:
        """Whether the pass is sure to stop as the next result is delivered, so that the result needs no copy."""
        is_last = len(self.results) + 1 >= len(self.readers)
        return is_last and self.stops_early and not self.is_nested and not self._modules_to_wait_for()

    def _has_all_results(self) -> bool:
        """Return whether every required read has its result; or, if all reads are optional, whether all of them do."""
        required = [reader for reader in self.readers if not reader.optional]
        return all(reader.key in self.results for reader in required or self.readers)

    def _stop_if_done(self) -> None:
        """Cut the pass short, if that is allowed and neither this `with` block nor an outer one awaits a result."""
        if self.stops_early and all(block._has_all_results() for block in (self, *self._outer_blocks)):
            raise _AllResultsDelivered

    def _end_pass(self, _root: nn.Module, _args: object, kwargs: Mapping[str, Any], output: object) -> object:
        """As the model's forward hook, take the spans' autograd graph off the output and the key-value caches."""
        if not self.is_called_by_library:  # The user is about to get the output.
            self.run_pending_checks()
        output = self.graph.strip(output)
        returned = output if isinstance(output, Mapping) else {}
        self.kv_caches += filter(is_kv_cache, [*kwargs.values(), *returned.values()])
        self._note_states({**kwargs, **returned})
        self.graph.strip(self.kv_caches)
        if self.listener is not None:
            self.listener.end(self)
        return output

    # ---- 4. Finish

    def _refuse_unfinished_reads(self) -> None:
        """As the `with` block ends, refuse a last pass that lacks a result. Never running the model is no mistake."""
        model_ran = self.n_passes > 0 or self.is_called_by_library or any(reader.started for reader in self.readers)
        if not (self.readers and model_ran):
            return
        for reader in self.readers:
            is_required = reader.started or not reader.optional
            if is_required and reader.key not in self.results:
                raise reader.unfinished_error()
        if not self.results:
            raise self.readers[0].unfinished_error()

    def _release_kv_caches(self) -> None:
        """Let go of the pass's key-value caches, first taking the spans' graph off any keys and values in them."""
        self.graph.strip(self.kv_caches)
        self.kv_caches = []

    def _dismantle(self) -> None:
        """As the `with` block ends, leave the model as it was found, and free all tensors but the results at once."""
        _OPEN_BLOCKS.remove(self)
        for reader in self.readers:
            reader.reset()
        self.readers = []
        self.edits = ()
        self.on_begin = []
        self.input = ModelInput()
        self._positions_on_device = {}
        self._states_left = []
        self._checks.discard()
        self._release_kv_caches()
        self.shared_helpers.clear()
        self.notes.clear()
        self.graph.strip_module_attributes(self.anatomy.modules)
        offload_again(self.anatomy.modules)


def notes_of(anatomy: Anatomy) -> Mapping[Hashable, Any]:
    """Return what edits have left for later reads in a model's current pass, such as an SAE's edited latents.

    It is empty if no `with` block follows the model in this thread.
    """
    blocks = _open_blocks_on(anatomy)
    return blocks[0].notes if blocks else {}


def current_pass(anatomy: Anatomy) -> ForwardPass:
    """Return the innermost `with` block that follows a model in this thread, for a site's view to ask of its pass."""
    return _open_blocks_on(anatomy)[-1]


def _open_blocks_in_this_thread() -> list[ForwardPass]:
    """Return the open `with following(...)` blocks that act on this thread's passes of any model, outermost first."""
    blocks = list(_OPEN_BLOCKS)  # A copy, as another thread may open or close one.
    return [block for block in blocks if acts_here(None if block.every_thread else block.thread.ident)]


def _open_blocks_on(anatomy: Anatomy) -> list[ForwardPass]:
    """Return the open `with following(...)` blocks that act on this thread's passes of one model, outermost first."""
    return [block for block in _open_blocks_in_this_thread() if block.anatomy.root is anatomy.root]
