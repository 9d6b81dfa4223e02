"""The parts of the `behaviours` benchmark, which removes and induces behaviours, and measures what that costs."""
