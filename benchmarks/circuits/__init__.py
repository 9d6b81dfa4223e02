"""How good circuits, graphs and steering are, beside their peers."""
