"""The parts of the `trace` benchmark, which judges graphs by evidence that is gathered without this package."""
