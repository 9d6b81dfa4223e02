"""Laws that any model obeys, whatever its design. They show whether lch_lens has understood a model.

1. With every unit kept, the logits are the model's.
2. With every head at another prompt's values, a token that both prompts end in is computed as in that prompt.
3. With a layer's neurons at another prompt's values, its MLP gives that prompt's output, and no other MLP is left.
4. With a token's node at another token's value, the logits are those of the prompt with that token.
5. With every edge removed, the logits are the counterfactual's. The effects of a source's edges add up to its own.
6. A centroid times a small step is the change in the span's readout.
7. Padding, batching, the shared prefix and a key-value cache change nothing.

Each law is a function that makes a few passes in a `LawTrial`, and returns its *breaches*. `first_use.py` tests the
cheap ones before a kind of unit is used on a model, and `model_check.py` tests them all.
"""
