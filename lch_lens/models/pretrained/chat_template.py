"""The user's `template_options=`, and running a tokenizer's chat template with them.

Some templates write today's date, which they get from the function `strftime_now`. Here it is replaced by one that
reads a fixed day, so that a saved result can have its own tokens again later. transformers passes a template only data,
so the replacement is a Jinja macro that looks each format up in a table of dates.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from datetime import date, datetime
from functools import cache
from typing import Any, NamedTuple

import jinja2
import jinja2.meta
from jinja2 import nodes

from lch_lens.errors import CentroidError, DataError

OPTION = "template_options= (--template-option)"
"""How a message names the argument."""
_CLOCK = "strftime_now"
"""The function by which a template reads the date, and the option that says which day it is to read."""
_UNKNOWN_FORMAT = "lch_lens has no date for the format "
_FIXED_CLOCK = (
    "{% macro strftime_now(format) %}"
    "{{ dates_by_format[format] if format in dates_by_format "
    "else raise_exception('" + _UNKNOWN_FORMAT + "' ~ format) }}"
    "{% endmacro %}\n"
)
"""Goes before a template, and writes nothing: transformers has Jinja drop the line break after a tag."""
_NOT_OPTIONS = {"messages", "add_generation_prompt", "continue_final_message", "raise_exception"}
"""What a template reads, but the chat itself or transformers decides."""


class TemplateOptions:
    """What one call passes to the chat template, beside the messages.

    Args:
        requested: The user's `template_options=`. The template must read each of them.
        remembered: Those that a circuit or a graph was made with. Each holds unless `requested` replaces it.
    """

    def __init__(self, requested: Mapping[str, Any] | None = None, remembered: Mapping[str, Any] | None = None) -> None:
        self.requested = _as_json_values({} if requested is None else requested)
        self._variables = {**(remembered or {}), **self.requested}
        self._day: str | None = self._variables.pop(_CLOCK, None)
        self._dates_by_format: dict[str, str] = {}

    @classmethod
    def of(cls, value: TemplateOptions | Mapping[str, Any] | None) -> TemplateOptions:
        """Return the `template_options` among a call's keywords, which a circuit may have joined with its own."""
        return value if isinstance(value, TemplateOptions) else cls(value)

    def to_remember(self) -> dict[str, Any]:
        """Return the options that give the chats rendered so far the same text on any day."""
        has_written_date = bool(self._dates_by_format)
        if has_written_date or _CLOCK in self.requested:
            return {**self._variables, _CLOCK: self._day}
        return dict(self._variables)

    def is_dated(self, tokenizer: Any) -> bool:
        """Return whether the tokenizer has a chat template that may write the date."""
        return bool(getattr(tokenizer, "chat_template", None)) and _CLOCK in self._template_of(tokenizer)

    def fix_day(self, tokenizer: Any, default: str | None = None) -> str:
        """Settle which day the template takes for today, and return it: the options' own, `default`, or today."""
        if self._day is None:
            message = {"role": "user", "content": ""}
            write_today = "{{ strftime_now('%Y-%m-%d') }}"
            self._day = default or tokenizer.apply_chat_template([message], chat_template=write_today, tokenize=False)
        return self._day

    def apply(self, tokenizer: Any, messages: Sequence[Mapping[str, Any]], **ending: bool) -> str:
        """Return the text that the tokenizer's template makes of some messages, with these options.

        Args:
            **ending: `add_generation_prompt` or `continue_final_message`, as in transformers.
        """
        if not getattr(tokenizer, "chat_template", None):
            raise DataError("This model's tokenizer has no chat template, so it can't take messages. Pass texts.")
        template = self._template_of(tokenizer)
        if self.requested:
            _check_options(self.requested, _variables_of(template))
        arguments: dict[str, Any] = {**self._variables, **ending}
        if _CLOCK in template:
            arguments["chat_template"] = _FIXED_CLOCK + template
            arguments["dates_by_format"] = self._dates_by_format
        while True:  # Each failure adds one of the template's date formats to the table.
            try:
                return tokenizer.apply_chat_template(messages, tokenize=False, **arguments)
            except jinja2.TemplateError as error:
                if not str(error).startswith(_UNKNOWN_FORMAT):
                    raise DataError(
                        f"This model's chat template refuses a chat: {error!s:.300}\nCorrect the messages, or {OPTION}."
                    ) from error
                date_format = str(error).removeprefix(_UNKNOWN_FORMAT)
            self._dates_by_format[date_format] = datetime.fromisoformat(self.fix_day(tokenizer)).strftime(date_format)

    def _template_of(self, tokenizer: Any) -> str:
        """Return the source of the tokenizer's template. Some have several, and another for chats with tools."""
        return tokenizer.get_chat_template(tools=self._variables.get("tools"))


def no_chat_error() -> CentroidError:
    """Return the error for template options that would be ignored, because no input goes through the template."""
    return CentroidError(
        f"{OPTION} is for the chat template, and no input here is a chat. Give a list of messages, each with a role "
        "and a content, or leave the options out."
    )


def _as_json_values(options: object) -> dict[str, Any]:
    """Return a copy of the user's options as a file would give them back, and refuse what no file could hold."""
    if not isinstance(options, Mapping) or not all(isinstance(name, str) for name in options):
        raise CentroidError(
            f'template_options= takes a dict, such as {{"enable_thinking": False}}, not {options!r:.80}.'
        )
    values = {}
    for name, value in options.items():
        try:
            values[name] = _as_day(value) if name == _CLOCK else json.loads(json.dumps(value, allow_nan=False))
        except (TypeError, ValueError) as error:
            raise CentroidError(
                f"The template option {name!r} can't be saved with a result ({error}). Give texts, numbers, booleans, "
                "lists and dicts. A date is a text, and a tool is its JSON schema."
            ) from None
    return values


def _as_day(value: object) -> str:
    """Return the value of the option "strftime_now" in ISO's form, and refuse one that isn't a date."""
    day = value.isoformat() if isinstance(value, date) else str(value)
    try:
        datetime.fromisoformat(day)
    except ValueError:
        raise CentroidError(
            f"The template option '{_CLOCK}' is the day to take for today, such as '2025-01-31', not {value!r:.80}."
        ) from None
    return day


class _Variables(NamedTuple):
    """The names that a template reads from its caller."""

    options: set[str]
    """All that a user can set."""
    booleans: set[str]
    """Those that it tests with `is true` or `is false`, for which 0 and "no" are neither."""


@cache
def _variables_of(template: str) -> _Variables:
    """Return what a template reads, in any of its branches."""
    # Plain Jinja lacks transformers' tag for the assistant's words. It encloses text, just as `with` does.
    plain_template = re.sub(r"(\{%[-+]?\s*(?:end)?)generation\b", r"\1with", template)
    tree = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(plain_template)
    booleans = {
        test.node.name
        for test in tree.find_all(nodes.Test)
        if test.name in ("true", "false") and isinstance(test.node, nodes.Name)
    }
    return _Variables(jinja2.meta.find_undeclared_variables(tree) - _NOT_OPTIONS, booleans)


def _check_options(options: Mapping[str, Any], variables: _Variables) -> None:
    """Refuse an option that the template would ignore, and a stand-in for a boolean that it would misread."""
    for name, value in options.items():
        if name not in variables.options:
            raise CentroidError(
                f"This model's chat template has no option {name!r}. It reads {sorted(variables.options) or 'none'}. "
                f"Correct {OPTION}, or leave it out."
            )
        is_word_for_false = isinstance(value, str) and value.lower() == "false"
        if is_word_for_false or (name in variables.booleans and not isinstance(value, bool)):
            raise CentroidError(f"The template option {name!r} takes True or False, not {value!r:.80}.")
