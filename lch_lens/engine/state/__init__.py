"""The parts that a `ForwardPass` is built from: its input, its autograd graph, its pending checks and its threads."""
