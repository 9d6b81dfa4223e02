"""The built-in task on subject-verb agreement."""

from __future__ import annotations

import itertools
import random
from typing import NamedTuple

EXAMPLE_PAIRS = 288
"""How many pairs there are: one for each subject, preposition and distractor."""
_DEFAULT_PAIRS = 48
_SUBJECTS = (
    *("doctor", "pilot", "farmer", "teacher", "student", "singer"),
    *("lawyer", "soldier", "writer", "player", "officer", "worker"),
)
_PREPOSITIONS = ("near", "behind", "beside")
_DISTRACTORS = ("car", "cars", "door", "doors", "tree", "trees", "table", "tables")
_SINGULAR_AND_PLURAL_VERBS = ((" is", " are"), (" was", " were"), (" has", " have"))


class AgreementPair(NamedTuple):
    """Two sentences that differ in the subject's number, and the verb that fits each."""

    prompt: str
    counterfactual: str
    toward: str
    """The verb that agrees with the prompt's subject."""
    versus: str
    """The verb that agrees with the counterfactual's subject."""


def agreement_pairs(n: int) -> list[AgreementPair]:
    """Return the first `n` pairs of a fixed, shuffled order. Prompts with plural and singular subjects alternate."""
    phrases = list(itertools.product(_SUBJECTS, _PREPOSITIONS, _DISTRACTORS))
    # Published figures rest on the default pairs and their verbs, so the remaining pairs have a generator of their own.
    rng = random.Random(0)
    default_phrases = rng.sample(phrases, _DEFAULT_PAIRS)
    shuffled = random.Random(1).sample(phrases, len(phrases))
    ordered = default_phrases + [phrase for phrase in shuffled if phrase not in default_phrases]

    pairs = []
    for index, (subject, preposition, distractor) in enumerate(ordered[:n]):
        singular = f"The {subject} {preposition} the {distractor}"
        plural = f"The {subject}s {preposition} the {distractor}"
        singular_verb, plural_verb = rng.choice(_SINGULAR_AND_PLURAL_VERBS)
        if index % 2 == 0:
            pairs.append(AgreementPair(plural, singular, plural_verb, singular_verb))
        else:
            pairs.append(AgreementPair(singular, plural, singular_verb, plural_verb))
    return pairs
