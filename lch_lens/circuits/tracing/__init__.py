"""One prompt's graph: the units that its answer needs, and the edges between them."""
