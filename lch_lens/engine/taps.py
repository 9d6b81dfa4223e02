"""Taps: the hooks by which a pass reads and replaces the tensor at a site.

They are torch's own module hooks. TransformerLens doesn't list them, so `reset_hooks` leaves them alone, and removing
them leaves the user's hooks alone. A tap acts only in the thread that made it, unless it is made for every thread.

The hooks at one site run in a fixed order, whenever they were added: the user's hooks, then each edit once, the
outermost block's first, then the activation caches and the reads. So a user's hook is part of the model that is edited,
and a cache holds what the next layer is given. `Stage` has the whole order. torch keeps a module's hooks in ordered
dictionaries by id, its *hook tables*, and the order is kept by sorting those.
"""

from __future__ import annotations

import threading
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from lch_lens.errors import SpanError
from lch_lens.models.hook_inspection import is_caching_hook
from lch_lens.models.parts.sites import Branches, Derived, Site, main_input, main_output
from lch_lens.models.parts.unhooked_calls import is_untapped

Visit = Callable[[Site, Tensor], Tensor | None]
"""Is given a site and its tensor, and returns a tensor to put in its place, or None to leave it."""
TensorVisit = Callable[[Tensor], Tensor | None]
"""A `Visit` that is given only the tensor."""
HookTable = Mapping[int, Callable[..., Any]]
"""A module's forward hooks or its forward pre-hooks, by id, in the order in which they run."""

_DERIVED_VALUES = WeakIdKeyDictionary()
"""Maps a module's output to the derived values behind it, so that each tap of one call sees the last one's edit."""
VARYING_ENTRIES = WeakIdKeyDictionary()
"""Maps a tensor that a visitor returns at a derived site to the entries that the visitor has made need a gradient.
A tensor that isn't listed gets a gradient in every entry, which in a mixture takes every expert for every token."""


class Stage(IntEnum):
    """When a tap runs, among all the hooks at its site. Within a stage, the tap that was made first runs first."""

    FORK = -1
    """A pass is led through the `fork` of some `Branches`."""
    BEFORE_HOOKS = 0
    HOOKS = 1
    """The user's hooks, in the user's order."""
    AFTER_HOOKS = 2
    EDITS = 3
    LATER_EDITS = 4
    """What `EDITS` is at a site that `follows_edits`."""
    REWIRING = 5
    """Under a mask on edges, a target is given its own view of what the edits left."""
    CACHES = 6
    """A library's hooks that only record activations, unless one of the user's hooks follows them."""
    READS = 7
    LAST = 8
    JOIN = 9
    """A pass is led through the `join` of some `Branches`."""


def acts_here(thread_id: int | None) -> bool:
    """Return whether a hook or a `with` block that belongs to a thread acts in the current thread.

    None stands for every thread, except those that lch_lens starts in order to run the model without its taps.
    """
    if thread_id is None:
        return not is_untapped()
    return thread_id == threading.get_ident()


class Hook:
    """Wraps each forward hook that lch_lens adds, to tell it from the user's, order it and keep it to a thread."""

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        stage: Stage = Stage.HOOKS,
        edits: bool = False,
        every_thread: bool = False,
        is_inside: bool = False,
    ) -> None:
        """Wrap a function that takes a torch hook's arguments.

        Args:
            stage: When it runs. By default it stays where it was registered, among the user's hooks.
            edits: Whether it may change values.
            every_thread: Whether it acts in every thread, and not only in this one.
            is_inside: Whether its tensor lies inside the module, so that it must precede all hooks on the output.
        """
        self.function = function
        self.edits = edits
        self.thread_id = None if every_thread else threading.get_ident()
        self.rank = stage - len(Stage) if is_inside else stage

    def __call__(self, *args: Any) -> Any:
        return self.function(*args) if acts_here(self.thread_id) else None


class RunningCalls:
    """Knows which threads are inside a call of some modules, from hooks that mark when each is entered and left."""

    def __init__(
        self, stack: ExitStack, modules: Iterable[nn.Module], *, every_thread: bool, until: nn.Module | None = None
    ) -> None:
        """Watch the modules until `stack` closes. If `until` is given, its return counts as leaving all of them."""
        self._entered: defaultdict[threading.Thread, set[nn.Module]] = defaultdict(set)
        self._n_begun: Counter[threading.Thread] = Counter()
        enter = Hook(self._mark_entered, every_thread=every_thread)
        leave = Hook(self._mark_left, every_thread=every_thread)
        for module in modules:
            stack.enter_context(module.register_forward_pre_hook(enter, prepend=True))
            stack.enter_context(module.register_forward_hook(leave, always_call=True))  # Also if the module raises.
        if until is not None:
            stack.enter_context(until.register_forward_hook(Hook(self._mark_all_left, every_thread=every_thread)))

    def is_inside(self, thread: threading.Thread) -> bool:
        """Return whether a thread has entered one of the modules, and not left it yet."""
        return bool(self._entered.get(thread))

    def n_begun(self, thread: threading.Thread) -> int:
        """Return how many calls of the modules a thread has begun so far. A rise shows that it is still at work."""
        return self._n_begun[thread]

    def _mark_entered(self, module: nn.Module, *_: object) -> None:
        """As a pre-hook, note that the current thread is now inside the module."""
        self._entered[threading.current_thread()].add(module)
        self._n_begun[threading.current_thread()] += 1

    def _mark_left(self, module: nn.Module, *_: object) -> None:
        """As a forward hook, note that the current thread has left the module."""
        self._entered[threading.current_thread()].discard(module)

    def _mark_all_left(self, *_: object) -> None:
        """As the forward hook of `until`, whose return ends the watched stretch, count this thread as outside."""
        self._entered[threading.current_thread()].clear()


@dataclass(frozen=True)
class Call:
    """One call of a site's module, as its hooks see it."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Any = None
    """What the module returned; None before it has run."""


CallVisit = Callable[[Tensor, Call], Tensor | None]
"""A `TensorVisit` that is also given the rest of the module's call."""


def tap(
    stack: ExitStack,
    site: Site,
    visit: TensorVisit,
    *,
    stage: Stage | None = None,
    edits: bool = False,
    every_thread: bool = False,
) -> None:
    """Call `visit` with the site's tensor until `stack` closes. If it returns a tensor, the pass goes on with that one.

    Args:
        stage: When to come among the site's hooks. Defaults to `Stage.EDITS` if `edits`, and else `Stage.READS`.
        edits: Declare that `visit` changes values, so that shortcuts which assume the plain model aren't taken.
        every_thread: Act in every thread, and not only in this one.
    """
    if stage is None:
        stage = Stage.EDITS if edits else Stage.READS
    tap_call(stack, site, lambda tensor, _: visit(tensor), stage, edits=edits, every_thread=every_thread)


def tap_call(
    stack: ExitStack, site: Site, visit: CallVisit, stage: Stage, *, edits: bool = False, every_thread: bool = False
) -> None:
    """Tap a site as `tap` does, for a visitor that needs the module's whole `Call` beside the tensor."""
    if site.branches is not None:
        stack.enter_context(_detour_through(site.branches, every_thread=every_thread))
    if site.entries is not None:
        visit = partial(_visit_entries, site.entries, visit)
    if site.follows_edits and stage is Stage.EDITS:
        stage = Stage.LATER_EDITS
    module = site.module
    site_tap = _SiteTap(stack, site, visit, every_thread=every_thread)
    function = site_tap.on_input if site.side == "input" else site_tap.on_output
    hook = Hook(function, stage=stage, edits=edits, every_thread=every_thread, is_inside=site.derived is not None)
    if site.side == "input":
        stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
        put_in_order(module._forward_pre_hooks)
        return
    stack.enter_context(module.register_forward_hook(hook, with_kwargs=True))
    # `run_with_hooks` and `run_with_cache` add their hooks after ours, so the table is sorted just before each call.
    sort_hooks = Hook(lambda called, _: put_in_order(called._forward_hooks), every_thread=every_thread)
    stack.enter_context(module.register_forward_pre_hook(sort_hooks))


class _SiteTap:
    """Adapts a visitor to torch's hooks: finds the site's tensor in a call, and puts any replacement back."""

    def __init__(self, stack: ExitStack, site: Site, visit: CallVisit, *, every_thread: bool) -> None:
        self._site = site
        self._visit = visit
        self._window: RunningCalls | None = None
        if site.window is not None:
            self._window = RunningCalls(stack, [site.window.within], every_thread=every_thread, until=site.window.until)

    def _is_intended_call(self) -> bool:
        """Return whether the module's current call is the one that the site means. A shared module has others."""
        is_in_window = self._window is None or self._window.is_inside(threading.current_thread())
        return is_in_window and self._site.active()

    def on_input(
        self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        """As a pre-hook, visit each argument that carries the site's tensor, and return the arguments to go on with."""
        if not self._is_intended_call():
            return None
        for tensor in inputs_at(self._site, args, kwargs):
            # A tensor that is passed several times, as in attention(x, x, x), is replaced everywhere at once.
            is_already_replaced = not any(value is tensor for value in (*args, *kwargs.values()))
            if is_already_replaced:
                continue
            replacement = self._visit(tensor, Call(args, kwargs))
            if replacement is not None:
                args = replace_tensor(args, tensor, replacement)
                kwargs = replace_tensor(dict(kwargs), tensor, replacement)
        return args, kwargs

    def on_output(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: object) -> object:
        """As a forward hook, visit the site's tensor, and return the module's new output, or None to keep the old."""
        if not self._is_intended_call():
            return None
        site = self._site
        tensor = output_at(site, output)
        call = Call(args, kwargs, output)
        if site.derived is None:
            replacement = self._visit(tensor, call)
        else:
            replacement = _visit_derived(site.derived, lambda values: self._visit(values, call), call, tensor)
        return None if replacement is None else replace_tensor(output, tensor, replacement)


def _visit_entries(entries: slice, visit: CallVisit, tensor: Tensor, call: Call) -> Tensor | None:
    """Visit some entries of each token's values, counted across any axis of heads, and leave the others as they are."""
    whole = tensor.flatten(start_dim=2) if tensor.ndim > 3 else tensor
    replacement = visit(whole[..., entries], call)
    if replacement is None:
        return None
    parts = [whole[..., : entries.start], replacement, whole[..., entries.stop :]]
    return torch.cat(parts, dim=-1).reshape(tensor.shape)


def _visit_derived(derived: Derived, visit: TensorVisit, call: Call, output: Tensor) -> Tensor | None:
    """Visit values that a module never holds in one tensor, such as the neurons of all its experts.

    The values are computed from the module's input. If the visitor changes them, the module's output is computed anew
    from the changed values and returned. Otherwise the result is None.
    """
    values = _DERIVED_VALUES.get(output)
    if values is None:
        values = derived.values(call.args, call.kwargs, output)
        _DERIVED_VALUES[output] = values
    replacement = visit(derived.shown(values))
    if replacement is None:
        return None
    new_values = derived.with_shown(values, replacement, VARYING_ENTRIES.pop(replacement, None))
    new_output = derived.output(new_values).reshape(output.shape)
    _DERIVED_VALUES[new_output] = new_values
    return new_output


_DETOURS: dict[tuple[Branches, int | None], _Detour] = {}
"""The detours that are now on, by their branches and the thread that they act in. None stands for every thread."""
_DETOURS_LOCK = threading.Lock()


@contextmanager
def _detour_through(branches: Branches, *, every_thread: bool) -> Iterator[None]:
    """Lead passes through the ends of some branches within the `with` block. All of a thread's taps share a detour."""
    key = (branches, None if every_thread else threading.get_ident())
    with _DETOURS_LOCK:
        if key not in _DETOURS:
            _DETOURS[key] = _Detour(branches, every_thread=every_thread)
        detour = _DETOURS[key]
        detour.n_taps += 1
    try:
        yield
    finally:
        with _DETOURS_LOCK:
            detour.n_taps -= 1
            if detour.n_taps == 0:
                _DETOURS.pop(key).hooks.close()


class _Detour:
    """The hooks that lead a pass through the `fork` and the `join` of some branches.

    The block adds the branches' outputs itself. So it is given the whole sum from the last branch, and zeros from the
    others, which changes no result.
    """

    def __init__(self, branches: Branches, *, every_thread: bool) -> None:
        self.hooks = ExitStack()
        self.n_taps = 0
        self._branches = branches
        self._call = threading.local()
        """What this thread's current call of the block has given the branches, and got from them so far."""

        def add(site: Site, visit: TensorVisit, stage: Stage) -> None:
            """Tap a branch. A detour for every thread gives way to a thread's own, so that a pass takes only one."""

            def is_in_charge() -> bool:
                return not every_thread or (branches, threading.get_ident()) not in _DETOURS

            tap(self.hooks, replace(site, active=is_in_charge), visit, stage=stage, every_thread=every_thread)

        for index, reader in enumerate(branches.readers):
            add(Site("a branch", reader, "input"), self._share_input if index else self._fork, Stage.FORK)
        for writer in branches.writers:
            add(Site("a branch", writer), self._join if writer is branches.writers[-1] else self._hold, Stage.JOIN)

    def _fork(self, tensor: Tensor) -> Tensor:
        """Pass the first branch's input through the fork."""
        self._call.outputs = []
        self._call.input = self._branches.fork(tensor)
        return self._call.input

    def _share_input(self, tensor: Tensor) -> Tensor:
        """Give a later branch what came out of the fork."""
        return self._call.input.reshape(tensor.shape)

    def _hold(self, output: Tensor) -> Tensor:
        """Keep a branch's output for the join, and give the block zeros."""
        self._call.outputs.append(output)
        return torch.zeros_like(output)

    def _join(self, output: Tensor) -> Tensor:
        """Add the earlier branches' outputs to the last one's, and pass the sum through the join."""
        call = vars(self._call)
        return self._branches.join(call.pop("input"), total=sum(call.pop("outputs"), output))


def inputs_at(site: Site, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[Tensor]:
    """Return the arguments of a call that carry the site's tensor: one, or three for an attention that takes three."""
    keys = main_input(args, kwargs)[site.first_input : site.first_input + site.copies]
    if not keys:
        raise SpanError(f"{site.name!r} takes no tensor. Choose a module that does.")
    return [args[key] if isinstance(key, int) else kwargs[key] for key in keys]


def output_at(site: Site, output: Any) -> Tensor:
    """Return the site's tensor from its module's output, which may be a tuple or a mapping."""
    tensor = main_output(output if site.field is None else output[site.field()])
    if tensor is None:
        raise SpanError(f"{site.name!r} gives {type(output).__name__}, not a tensor. Choose another.")
    return tensor


def replace_tensor(holder: Any, old: Tensor, new: Tensor) -> Any:
    """Return a module's arguments or output with `new` wherever they held `old`. A mapping is changed in place."""
    if holder is old:
        return new
    if isinstance(holder, MutableMapping):
        for key, value in list(holder.items()):
            if value is old:
                holder[key] = new
    elif isinstance(holder, tuple | list):
        rebuild = getattr(holder, "_make", type(holder))  # A named tuple has `_make`.
        return rebuild([new if value is old else value for value in holder])
    return holder


def put_in_order(hooks: HookTable) -> None:
    """Sort one of a module's hook tables by `Stage`, in place. Others' hooks keep their order among themselves."""
    if len(hooks) < 2:
        return
    sort_keys = _sort_keys(hooks)
    for hook_id in sorted(sort_keys, key=sort_keys.__getitem__):
        with suppress(KeyError):  # Another thread has removed the hook.
            cast("OrderedDict[int, object]", hooks).move_to_end(hook_id)


def _sort_keys(hooks: HookTable) -> dict[int, tuple[int, int]]:
    """Return, by hook id, the stage of each hook in a table and its order within that stage.

    A library's caching hook moves to after the edits only if no hook of the user's follows it. Otherwise it would
    record another tensor than it does without lch_lens.
    """
    sort_keys: dict[int, tuple[int, int]] = {}
    only_caches_follow = True
    entries = list(hooks.items())
    for index in reversed(range(len(entries))):
        hook_id, hook = entries[index]
        if not isinstance(hook, Hook):
            only_caches_follow = only_caches_follow and is_caching_hook(hook)
            sort_keys[hook_id] = (Stage.CACHES if only_caches_follow else Stage.HOOKS, index)
        elif hook.rank == Stage.HOOKS:
            sort_keys[hook_id] = (hook.rank, index)
        else:
            sort_keys[hook_id] = (hook.rank, hook_id)  # Ids grow with time, so an outer `with` block's tap is first.
    return sort_keys
