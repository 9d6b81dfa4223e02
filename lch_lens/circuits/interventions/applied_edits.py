"""Putting on whatever a user passes as an edit, once for each batch, and telling if it never reached the model."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, ContextDecorator
from typing import Any, TypeVar

from torch import nn

from lch_lens.calls import ArgumentError
from lch_lens.engine.state.edit_context import EditContext
from lch_lens.engine.taps import HookTable
from lch_lens.engine.user_code import has_users_code, users_hooks
from lch_lens.errors import CentroidError
from lch_lens.models.anatomy import Anatomy

Result = TypeVar("Result")
UsersEdit = AbstractContextManager[Any] | Callable[[], AbstractContextManager[Any]]
"""A context that edits the model, or a function without arguments that returns one."""

_PASS_A_FUNCTION = "Pass a function that makes it anew, such as lambda: model.hooks(fwd_hooks=hooks)."


class AppliedEdit:
    """A user's edit, which can be put on any number of times.

    Args:
        anatomy: The anatomy of the model that it should edit.
        edit: What the user passed.
        name: What a message calls it, at the start of a sentence.
    """

    def __init__(self, anatomy: Anatomy, edit: UsersEdit, name: str = "The edit") -> None:
        self._anatomy = anatomy
        self.name = name
        is_function = callable(edit) and not isinstance(edit, AbstractContextManager)
        context: Any = self._made_by(edit) if is_function else edit
        self._context = context
        self._check_context()
        self._function: Any = None
        # One of ours is kept, since making it may take a pass over a reference.
        if is_function and not self.is_ours:
            self._function = edit
            with self._context:  # Some contexts add their hooks as they are made, and these must come off.
                pass
        self._has_added_hooks = False

    def _made_by(self, function: Any) -> Any:
        """Return what a user's function gives, and explain if it can't be called without arguments."""
        try:
            return function()
        except TypeError as error:
            raise ArgumentError(
                f"{self.name} is a function, and calling it without arguments failed: {error}. Pass the context "
                "itself, such as circuit.knockout(model); and for several strengths, a dict of contexts."
            ) from error

    def _check_context(self) -> None:
        """Refuse what is no context, and a context of ours that is on already or belongs to another model."""
        context = self._context
        if not isinstance(context, AbstractContextManager):
            raise ArgumentError(
                f"{self.name} must be a context such as circuit.knockout(model), or a function that returns one, and "
                f"not a {type(context).__name__}."
            )
        if not isinstance(context, EditContext):
            return
        if context.anatomy.root is not self._anatomy.root:
            raise CentroidError(
                f"{self.name} was made for another model object, and would leave this one as it is. Make it again "
                "with the model that is measured."
            )
        if context.is_entered:
            raise CentroidError(
                f"{self.name} is already on, so there is no unedited model to compare with. Make this call outside "
                "its `with` block."
            )

    @property
    def is_ours(self) -> bool:
        """Whether it is one of this library's edits, of which it is known how they treat a prompt's end."""
        return isinstance(self._context, EditContext)

    @property
    def counts_from_end(self) -> bool:
        """Whether it is known to choose its positions from the end of each pass."""
        return self.is_ours and self._context.counts_from_end

    def run(self, work: Callable[[], Result]) -> Result:
        """Return what `work` returns with the edit on. Refuse a user's context that doesn't go on and off each time."""
        if self.is_ours:
            with self._context:
                return work()
        n_hooks_before = self._count_hooks()
        n_users_hooks_before = self._count_users_hooks()
        results = []

        def edited_work() -> None:
            adds_hooks = self._count_hooks() > n_hooks_before
            if self._has_added_hooks and not adds_hooks:
                raise ArgumentError(f"{self.name} added no hooks when it was entered again. {_PASS_A_FUNCTION}")
            self._has_added_hooks = adds_hooks
            results.append(work())

        self._call_within(self._context if self._function is None else self._function(), edited_work)
        if not results:
            raise ArgumentError(f"{self.name} swallowed an error of the model's pass. Let its context raise errors.")
        if self._count_users_hooks() != n_users_hooks_before:
            raise ArgumentError(
                f"{self.name} doesn't leave the model's hooks as it found them, so the passes without it aren't all of "
                f"one model. It may be on already, or leave its hooks on. {_PASS_A_FUNCTION}"
            )
        return results[0]

    def _call_within(self, context: AbstractContextManager[Any], work: Callable[[], None]) -> None:
        """Call a function within a context. One from `@contextmanager` starts anew for each call that it decorates."""
        if not isinstance(context, ContextDecorator):
            with context:
                work()
            return
        try:
            context(work)()
        except AttributeError as error:
            if error.obj is not context:  # Once it has been entered, it lacks the function to start anew with.
                raise
            raise ArgumentError(f"{self.name} is already on, or used up. {_PASS_A_FUNCTION}") from error

    def _hook_tables(self) -> list[tuple[nn.Module, HookTable]]:
        """Return the tables of forward hooks and pre-hooks that aren't empty, each with its module."""
        modules = {*self._anatomy.modules, *self._anatomy.model.modules()}
        tables = ((module, table) for module in modules for table in (module._forward_hooks, module._forward_pre_hooks))
        return [(module, table) for module, table in tables if table]

    def _count_hooks(self) -> int:
        """Return how many hooks the model has, of any owner."""
        return sum(len(table) for _, table in self._hook_tables())

    def _count_users_hooks(self) -> int:
        """Return how many of the model's hooks are neither ours nor a library's."""
        return sum(len(users_hooks(module, table)) for module, table in self._hook_tables())

    def require_reason_for_zero(self) -> None:
        """Refuse an edit that changed no logit at all, unless it is seen to have been on, and only when it should.

        A strength of zero changes nothing, and nor does a hook that waits for something which the data lacks.
        """
        if self.is_ours:
            return
        if not self._has_added_hooks:
            raise CentroidError(
                f"{self.name} changed no logit, and put no hook on this model. It may have been made for another model "
                "object, or be on already. Make it for this model, and call this outside its `with` block."
            )
        if any(map(has_users_code, self._anatomy.modules)):
            raise CentroidError(
                f"{self.name} changed no logit, and the model has hooks or edits without it, so it may be on already. "
                "Make this call outside its `with` block, and take off hooks that were left on."
            )
