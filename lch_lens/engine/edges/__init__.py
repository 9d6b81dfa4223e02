"""A pass under a mask on its edges, in which each head and MLP reads its own mixture of what earlier ones wrote.

A *source* writes to the residual stream: the embedding, a head or an MLP. A *target* reads it: a head's query, key or
value, an MLP, or the logits. An *edge* joins a source to a later target. A source's *change* is its live output less
its output at the baseline. A *stage* is a set of targets that read the same sources: a layer's heads, its MLP, or the
logits. A *reader* is one mixture of the sources that is computed; targets that keep the same edges can share one.

`wiring.py` finds how a model's blocks read and write the stream, and `rewiring.py` has the algorithm.
`rewired_heads.py` gives heads their own inputs, and `edge_gradients.py` differentiates a pass without keeping those.
"""
