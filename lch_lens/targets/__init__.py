"""Targets: a neuron, an SAE's latent or a direction, whose value is a metric in place of the logits.

`target.py` has what the user named, and `located_targets.py` reads that on one model. `earlier_units.py` finds the
units that can change it. (The targets of edges, in `engine/edges/`, are something else: whatever an edge leads into.)

A direction is also an edit. `direction_search.py` finds one between two sets of prompts, and `direction_edits.py` adds
or removes it.
"""
