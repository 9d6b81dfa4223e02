"""One SAELens SAE beside its model: what it reads, its codes, and where they can be spliced in."""
