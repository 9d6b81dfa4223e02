"""The explorer: the interactive page that circuits of units, circuits of edges and one prompt's graphs share."""
