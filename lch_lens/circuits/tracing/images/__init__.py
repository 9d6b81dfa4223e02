"""What is particular to the graph of an image: its regions, their swaps, and where its pooled units act."""
