"""The check for features that need a position to mean the same in every layer."""

from __future__ import annotations

from lch_lens.errors import CentroidError
from lch_lens.models import Anatomy


def require_one_sequence(anatomy: Anatomy, feature: str) -> None:
    """Refuse an encoder-decoder model, whose two halves count positions along different sequences.

    `feature` is what needs one sequence, as the subject of the message, such as "A graph".
    """
    if anatomy.is_encoder_decoder:
        raise CentroidError(
            f"{feature} needs units that all lie along one sequence, and this model's encoder and decoder each have "
            "their own. Leave it out: the circuit and its tests don't need it."
        )
