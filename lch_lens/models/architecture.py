"""What a model shares with its fine-tunes, in any library: its family and its sizes.

A saved circuit records this, so that it is refused on a model in which its unit numbers would mean something else.
"""

from __future__ import annotations

from dataclasses import astuple, dataclass

from lch_lens.models.anatomy import Anatomy
from lch_lens.models.pretrained.origin import config_of


@dataclass(frozen=True)
class Architecture:
    """A model's family and sizes. Sizes alone won't do: GPT-2 and OPT-125m have as many heads and neurons."""

    family: str | None
    """The name of its package in transformers, such as "gpt_neox". None for any other model."""
    n_layers: int
    d_model: int | None
    """The width of its residual stream, if that is known."""

    @classmethod
    def of(cls, anatomy: Anatomy) -> Architecture:
        """Return a model's architecture, from its transformers config, or else from its TransformerLens `cfg`."""
        config = config_of(anatomy.model)
        if config is None:
            cfg = getattr(anatomy.model, "cfg", None)
            family = _family_of_class_name(getattr(cfg, "original_architecture", None))
            return cls(family, anatomy.n_layers, getattr(cfg, "d_model", None))
        # CLIP's numbered layers are its vision tower's, so its text config would give the wrong width.
        is_dual_encoder = hasattr(config, "vision_config") and not anatomy.is_causal
        text_config = getattr(config, "text_config", config)
        d_model = None if is_dual_encoder else getattr(text_config, "hidden_size", None)
        return cls(_family_of(type(config)), anatomy.n_layers, d_model)

    def fits(self, other: Architecture) -> bool:
        """Return whether two architectures agree wherever both are known, so that a circuit's units fit both."""
        pairs = zip(astuple(self), astuple(other), strict=True)
        return all(ours == theirs for ours, theirs in pairs if ours is not None and theirs is not None)

    def __str__(self) -> str:
        """Describe the architecture for an error message, as in "gpt2 with 12 layers of width 768"."""
        width = "" if self.d_model is None else f" of width {self.d_model}"
        return f"{self.family or 'a model'} with {self.n_layers} layers{width}"


def _family_of_class_name(class_name: str | None) -> str | None:
    """Return the family, such as "gpt2", of a transformers class's name. `HookedTransformer` keeps only that."""
    if class_name is None:
        return None
    import transformers

    return _family_of(getattr(transformers, class_name, object))


def _family_of(cls: type) -> str | None:
    """Return a class's model family, such as "gpt_neox": the transformers package of it or of a base; or None."""
    for base in cls.__mro__:
        packages = base.__module__.split(".")
        if packages[:2] == ["transformers", "models"]:
            return packages[2]
    return None
