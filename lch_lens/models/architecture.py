"""What a model shares with its fine-tunes, in any library: its family and its sizes."""

from __future__ import annotations

from dataclasses import dataclass

from lch_lens.models.anatomy import Anatomy
from lch_lens.models.pretrained.origin import config_of


@dataclass(frozen=True)
class Architecture:
    """Models of two families can have the same numbers of heads and neurons, as GPT-2 and OPT-125m do."""

    family: str | None
    """The name of its package in transformers, such as "gpt_neox". None for any other model."""
    n_layers: int
    d_model: int | None

    @classmethod
    def of(cls, anatomy: Anatomy) -> Architecture:
        """Return a model's."""
        config = config_of(anatomy.model)
        if config is not None:
            d_model = getattr(getattr(config, "text_config", config), "hidden_size", None)
            is_two_towers = hasattr(config, "vision_config") and not anatomy.is_causal
            return cls(_family_of(type(config)), anatomy.n_layers, None if is_two_towers else d_model)
        cfg = getattr(anatomy.model, "cfg", None)
        converted_from = getattr(cfg, "original_architecture", None)
        return cls(_family_named(converted_from), anatomy.n_layers, getattr(cfg, "d_model", None))

    def fits(self, other: Architecture) -> bool:
        """Return whether two agree in all that is known of both."""
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return all(ours == theirs for ours, theirs in pairs if None not in (ours, theirs))

    def __str__(self) -> str:
        width = "" if self.d_model is None else f" of width {self.d_model}"
        return f"{self.family or 'a model'} with {self.n_layers} layers{width}"


def _family_named(class_name: str | None) -> str | None:
    if class_name is None:
        return None
    import transformers

    return _family_of(getattr(transformers, class_name, object))


def _family_of(cls: type) -> str | None:
    homes = (base.__module__.split(".") for base in cls.__mro__)
    return next((home[2] for home in homes if home[:2] == ["transformers", "models"]), None)
