import pytest


@pytest.fixture
def no_groups(monkeypatch):
    """For tests of a graph's nodes and edges. On a tiny model, its groups take over a third of the time."""
    monkeypatch.setattr("lch_lens.circuits.tracing.prompt_tracing.with_groups", lambda graph, _: graph)
