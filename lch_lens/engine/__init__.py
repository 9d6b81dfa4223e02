"""One function, `forward.run`, runs and edits every pass. The product ``Jᵀv`` is one of the things that it can read."""
