"""How good circuits, graphs and steering are, beside their peers: the other methods for the same job."""
