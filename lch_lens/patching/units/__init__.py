"""The kinds of unit that a patcher can mask, and the choice among them that `units=` makes."""
