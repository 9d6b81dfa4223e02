"""A span's centroid, ``Jᵀv``, as a read of a pass; the two ways to speed it up; and the public calls that return it.

`J` is the Jacobian of the span's end with respect to its start, and `v` is the *readout*, by default all ones.
"""
