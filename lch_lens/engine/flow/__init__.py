"""Finding by experiment where a token enters a model, where one position reaches another, and what follows an MLP.

The first two searches are each one pass over two made-up rows. Wherever the rows come to differ, the search notes the
module and makes them the same again. If they end up the same, nothing has been missed.
"""
