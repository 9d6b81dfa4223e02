"""The product ``Jᵀv`` as a read of a pass, the two ways to speed it up, and the public calls that return it."""
