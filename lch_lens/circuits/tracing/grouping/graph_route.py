"""Choosing the few routes through a graph's groups that its finding describes.

A route is built around a *central* group, which carries a word that matters. It starts at a word that the finding
names, may pass one group upstream of the central one, and goes on toward the output. Every step is a measured edge
that helps the answer, and no group on it is an opposing one. The word and the group that matter most get a route of
their own if the others miss them.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import pandas as pd

from lch_lens.circuits.tracing.grouping.group_links import link_effects, main_words, words_that_matter
from lch_lens.circuits.tracing.grouping.node_roles import NodeRoles

if TYPE_CHECKING:
    from lch_lens.circuits.tracing.graph import Graph

_LEAST_SHARE = 0.15
"""A group upstream, or a further route, feeds a group if it gives this share of its departure from its baseline."""
_WORTH_OF_KNOWN_PATTERN = 2
"""Heads of a known pattern, such as previous-token heads, tell a reader more, so their edge counts this many times."""
_WEAKEST_STEERING_GROUP = 0.5
"""Heads at the central group's own position are on the route only if they have this share of its effect."""
_WEAKEST_FURTHER_ROUTE = 0.25
"""A further route to the output needs this share of the score of the first one's central group."""
_MOST_LATER_GROUPS = 2
_WEAKEST_LATER_STEP = 0.1
"""A step downstream needs this share of the central group's measured effect."""
_LEAST_WORTH_OF_WORD = 1 / 3
"""Any word that a group attends to counts for this share of the strongest word, since it may hold others' meaning."""
_CLEARLY_LARGER = 1.5
"""A route into heads starts at their own word if that moves them this many times as much as the word they attend to."""


def main_routes(graph: Graph) -> list[pd.DataFrame]:
    """Return up to three routes from different words, each as rows of `group_edges` in order."""
    return [graph.group_edges.loc[[edge.row for edge in route]] for route in _RouteFinder(graph).routes()]


def are_plain_readings(graph: Graph, routes: list[pd.DataFrame]) -> bool:
    """Return whether each route goes from a word to heads that attend to it, and from those straight to the output."""
    finder = _RouteFinder(graph)
    return all(finder.is_plain_reading([finder.edge_at[row] for row in steps.index]) for steps in routes)


class _Edge(NamedTuple):
    """A row of `group_edges`. It starts at a `source` group or a `token`, and its `target` is None for the output."""

    row: int
    source: str | None
    token: int | None
    target: str | None
    measured: float
    share: float


class _Group(NamedTuple):
    """What the choice of a route needs to know of a group that helps."""

    effect: float
    position: int | None
    words_read: list[str]
    has_known_pattern: bool


class _RouteFinder:
    """Finds routes along the edges among a graph's named words, its helping groups and its output."""

    def __init__(self, graph: Graph) -> None:
        self._groups = _helping_groups(graph)
        self._texts = graph.nodes["token"].to_dict()
        self._positions = graph.nodes["position"].dropna().to_dict()
        clear_words = words_that_matter(graph)
        named_words = main_words(graph)
        # The last token can start a route only if no other word matters.
        self._named_words = (named_words if len(named_words) else clear_words[clear_words > 0]).to_dict()
        least_worth = _LEAST_WORTH_OF_WORD * clear_words.max() if len(clear_words) else 0
        self._worth_of_words = dict.fromkeys(graph.tokens, least_worth)
        for row, effect in clear_words.sort_values().items():
            self._worth_of_words[self._texts[row]] = max(effect, least_worth)

        self._edges = []
        edges = graph.group_edges
        was_measured = edges["measured"].notna() | edges["share"].notna()
        edges = edges.assign(measured=link_effects(graph).where(was_measured))
        for row, *ends, measured, share in edges[list(_Edge._fields[1:])].itertuples():
            source, token, target = (None if pd.isna(end) else end for end in ends)
            edge = _Edge(row, source, token, target, measured, share)
            starts_well = edge.token in self._named_words or (edge.source in self._groups and measured > 0)
            if starts_well and (edge.target is None or (edge.target in self._groups and share > 0)):
                self._edges.append(edge)
        self.edge_at = {edge.row: edge for edge in self._edges}

    def routes(self) -> list[list[_Edge]]:
        """Return the routes that `main_routes` describes."""
        scores = self._central_groups(used_words=set())
        if not scores:
            return []
        first = self._route_through(next(iter(scores)))
        least_score = _WEAKEST_FURTHER_ROUTE * max(scores.values())
        second = self._further_route(first, least_score)
        third = self._further_route(first + second, least_score)
        if all(map(self.is_plain_reading, (first, second, third))):
            return [first, second, third]
        second = second or self._route_of_strongest_group(first)
        return [route for route in (first, second, self._route_of_top_word(first + second)) if route]

    def _route_of_strongest_group(self, taken: list[_Edge]) -> list[_Edge]:
        """Return a route from a new word through the group that helps most, unless the `taken` edges pass that."""
        strongest = max(self._groups, key=lambda name: self._groups[name].effect)
        start = self._step_from_own_word(strongest, self._starting_words(taken))
        if strongest in _groups_on(taken) or not start:
            return []
        return self._continued(start[0], taken)

    def _route_of_top_word(self, taken: list[_Edge]) -> list[_Edge]:
        """Return a route from the word that matters most, unless one of the `taken` edges starts there."""
        top_word = next(iter(self._named_words), None)
        steps = [edge for edge in self._edges if edge.token is not None and edge.token == top_word]
        if not steps or set(steps) & set(taken):
            return []
        passed = _groups_on(taken)
        return self._continued(max(steps, key=lambda edge: (edge.target in passed, edge.measured)), taken)

    def _continued(self, step: _Edge, taken: list[_Edge]) -> list[_Edge]:
        """Return a word's edge and the steps after it, up to the first group that the `taken` edges pass."""
        passed = _groups_on(taken)
        route = [step, *self._steps_downstream(str(step.target))]
        return next((route[:length] for length, edge in enumerate(route, start=1) if edge.target in passed), route)

    def _starting_words(self, edges: list[_Edge]) -> set[str]:
        """Return the words that some edges start at."""
        return {self._texts[edge.token] for edge in edges if edge.token is not None}

    def is_plain_reading(self, route: list[_Edge]) -> bool:
        """Return whether a route goes from a word to heads that attend to it, and from those straight to the output."""
        if len(route) != 2 or route[0].token is None or route[1].target is not None:
            return False
        return self._texts[route[0].token] in self._groups[str(route[0].target)].words_read

    def _central_groups(self, used_words: set[str]) -> dict[str, float]:
        """Return the groups that lead on, by falling score: a group's effect times that of a word that it reads.

        The `used_words` don't count. If no group reads a word, the score is the effect alone.
        """
        effects = {edge.source: self._groups[edge.source].effect for edge in self._edges if edge.source is not None}
        for edge in self._edges:
            if edge.source is not None and edge.target is None:
                effects[edge.source] = max(effects[edge.source], edge.measured)
        carried = {}
        for name, effect in effects.items():
            words = set(self._groups[name].words_read) - used_words
            carried[name] = effect * max((self._worth_of_words[word] for word in words), default=0)
        scores = carried if any(score > 0 for score in carried.values()) else effects
        return {name: scores[name] for name in sorted(scores, key=lambda name: -scores[name]) if scores[name] > 0}

    def _route_through(self, centre: str) -> list[_Edge]:
        """Return the route through a central group."""
        downstream = self._steps_downstream(centre)
        later_groups = {edge.target for edge in downstream}
        for step in self._steps_upstream(centre):
            start = self._step_from_own_word(str(step.source), used_words=set())
            if start and step.source not in later_groups:
                return [*start, step, *downstream]
        # A word can reach heads by way of another that they attend to.
        start = self._step_from_own_word(centre, used_words=set()) or self._strongest(self._from_words(centre))
        return start + downstream

    def _further_route(self, taken: list[_Edge], least_score: float) -> list[_Edge]:
        """Return a route from another word than those that are `taken`, or no edges.

        It must clearly feed an earlier route, or be strong and reach the output.
        """
        passed = _groups_on(taken)
        used_words = {word for name in passed for word in self._groups[name].words_read[:1]}
        used_words |= self._starting_words(taken)
        for centre, score in self._central_groups(used_words).items():
            start = self._step_from_own_word(centre, used_words)
            if centre in passed or not start:
                continue
            route = start + self._steps_downstream(centre)
            for length, edge in enumerate(route, start=1):
                feeds_earlier_route = edge.target in passed and edge.share >= _LEAST_SHARE
                if feeds_earlier_route or (edge.target is None and score >= least_score):
                    return route[:length]
        return []

    def _from_words(self, name: str) -> list[_Edge]:
        """Return the edges from named words to a group."""
        return [edge for edge in self._edges if edge.token is not None and edge.target == name]

    def _strongest(self, from_words: list[_Edge]) -> list[_Edge]:
        """Return the one of some words' edges that matters most, or none if there are none."""
        return sorted(from_words, key=lambda edge: -edge.share * self._named_words[edge.token])[:1]

    def _step_from_own_word(self, name: str, used_words: set[str]) -> list[_Edge]:
        """Return the strongest edge to a group from a word that it reads, or else is at. There may be none."""
        group = self._groups[name]
        unused = [edge for edge in self._from_words(name) if self._texts[edge.token] not in used_words]
        if not group.words_read:
            return self._strongest(unused)
        read = self._strongest([edge for edge in unused if self._texts[edge.token] in group.words_read])
        own = [edge for edge in self._from_words(name) if self._positions.get(edge.token) == group.position]
        if read and not (own and own[0].share > _CLEARLY_LARGER * read[0].share):
            return read
        return [edge for edge in own if edge in unused][:1]

    def _steps_upstream(self, name: str) -> list[_Edge]:
        """Return the edges by which other groups bring a group something from elsewhere, the best first."""
        group = self._groups[name]
        strengths = {}
        for edge in self._edges:
            if edge.source is None or edge.target != name or edge.share < _LEAST_SHARE:
                continue
            source = self._groups[edge.source]
            is_elsewhere = group.position is None or source.position not in (group.position, None)
            is_strong_reader = source.words_read and source.effect >= _WEAKEST_STEERING_GROUP * group.effect
            if is_elsewhere or is_strong_reader:
                strengths[edge] = edge.measured * (_WORTH_OF_KNOWN_PATTERN if source.has_known_pattern else 1)
        return sorted(strengths, key=strengths.__getitem__, reverse=True)

    def _steps_downstream(self, name: str) -> list[_Edge]:
        """Return the strongest edges from a group to the output, or as far toward it as they go."""
        strong = [edge for edge in self._edges if edge.measured > _WEAKEST_LATER_STEP * self._groups[name].effect]
        visited = [name]
        steps: list[_Edge] = []
        steps_to_output: list[_Edge] = []
        while onward := [edge for edge in strong if edge.source == visited[-1] and edge.target not in visited]:
            steps_to_output = next(([*steps, edge] for edge in onward if edge.target is None), steps_to_output)
            strongest = max(onward, key=lambda edge: edge.measured)
            if strongest.target is None or len(steps) == _MOST_LATER_GROUPS:
                break
            steps.append(strongest)
            visited.append(strongest.target)
        return steps_to_output or steps


def _groups_on(edges: list[_Edge]) -> set[str]:
    """Return the names of the groups that some edges join."""
    return {name for edge in edges for name in (edge.source, edge.target) if name is not None}


def _helping_groups(graph: Graph) -> dict[str, _Group]:
    """Return the groups that help the answer, by name: by their measured effects, or on paths that backups hide."""
    roles = NodeRoles(graph)
    rows_by_group = graph._unit_nodes.groupby("group").groups
    groups = {}
    for name, effect in graph.groups["measured"].items():
        rows = list(rows_by_group.get(name, []))
        if rows and (effect > 0 or roles.helps[rows].any()):
            groups[name] = _Group(effect, roles.position(rows), roles.words_read(rows), roles.pattern(rows) is not None)
    return groups
