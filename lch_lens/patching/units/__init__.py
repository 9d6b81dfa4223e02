"""The set of units that one call can mask, and how `units=` and `layers=` choose it."""
