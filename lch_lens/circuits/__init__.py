"""Which neurons and heads make a model do a thing: their effects, and a small set that carries the behaviour."""

from lch_lens.circuits.circuit import Circuit, Report
from lch_lens.circuits.comparison import Comparison, compare
from lch_lens.circuits.explanation import Explanation
from lch_lens.circuits.finding import find
from lch_lens.circuits.graph import Graph
from lch_lens.circuits.mib import MibCurve, mib_curve
from lch_lens.circuits.reference import Reference
from lch_lens.circuits.task import Task
from lch_lens.circuits.tracing import trace
from lch_lens.circuits.unit_effects import Effects, effects

__all__ = [
    "Circuit",
    "Comparison",
    "Effects",
    "Explanation",
    "Graph",
    "MibCurve",
    "Reference",
    "Report",
    "Task",
    "compare",
    "effects",
    "find",
    "mib_curve",
    "trace",
]
