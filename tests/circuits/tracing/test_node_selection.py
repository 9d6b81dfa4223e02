"""The rule that chooses a graph's nodes, on cases that are small enough to work out by hand."""

import pytest
import torch

from lch_lens.circuits.tracing.node_selection import Candidate, rank_units, take_with_carriers


def neuron(unit_id, layer, *, is_at_readout):
    return Candidate(unit_id, layer, magnitude=1.0, is_at_readout=is_at_readout, sees_other_positions=False)


def head(unit_id, layer, magnitude, *, is_at_readout=True):
    return Candidate(unit_id, layer, magnitude, is_at_readout=is_at_readout, sees_other_positions=True)


EARLY = neuron(0, layer=1, is_at_readout=False)
OTHER_EARLY = neuron(1, layer=0, is_at_readout=False)
LAST = neuron(2, layer=3, is_at_readout=True)
TOO_HIGH = neuron(3, layer=3, is_at_readout=False)
SAME_LAYER = head(4, layer=1, magnitude=9.0)
STRONG = head(5, layer=2, magnitude=0.5)
WEAK = head(6, layer=3, magnitude=0.1)
EARLY_HEAD = head(7, layer=2, magnitude=1.0, is_at_readout=False)


@pytest.mark.parametrize(
    ("size", "expected"),
    [(9, [3, 0, 1, 2]), (10, [1, 3, 0, 2]), (20, [1, 3, 2, 0])],
)
def test_a_tenth_of_the_places_are_open_to_hindering_units(size, expected):
    assert rank_units(torch.tensor([1.0, -5.0, -2.0, 3.0, 0.0]), size).tolist() == expected


@pytest.mark.parametrize(
    ("ranking", "size", "expected"),
    [
        pytest.param([LAST], 5, [LAST], id="a unit at the readout needs no carrier"),
        pytest.param([EARLY], 5, [EARLY, STRONG], id="an earlier one brings the strongest later head"),
        pytest.param([EARLY, OTHER_EARLY], 5, [EARLY, STRONG, OTHER_EARLY], id="one carrier serves several"),
        pytest.param([WEAK, EARLY], 5, [WEAK, EARLY], id="a head that is taken already serves"),
        pytest.param([LAST, EARLY], 5, [LAST, EARLY, STRONG], id="a neuron carries nothing"),
        pytest.param([EARLY_HEAD], 5, [EARLY_HEAD, WEAK], id="a head at an earlier token needs one too"),
        pytest.param([EARLY, STRONG, LAST], 3, [EARLY, STRONG, LAST], id="a carrier takes one place"),
        pytest.param([EARLY, LAST], 1, [LAST], id="without room for both, neither is taken"),
        pytest.param([TOO_HIGH], 5, [TOO_HIGH], id="with no later head, it is taken alone"),
    ],
)
def test_units_bring_their_carriers(ranking, size, expected):
    assert take_with_carriers(ranking, [SAME_LAYER, STRONG, WEAK], size) == expected
