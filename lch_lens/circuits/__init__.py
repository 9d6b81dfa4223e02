"""Which neurons and heads make a model do a thing: their effects, and a small set that carries the behaviour."""

from lch_lens.circuits.circuit import Circuit
from lch_lens.circuits.circuit_comparison import Comparison, compare
from lch_lens.circuits.explaining.explanation import Explanation
from lch_lens.circuits.finding import find
from lch_lens.circuits.fitting.report import Report
from lch_lens.circuits.interventions.damage import SideEffects
from lch_lens.circuits.interventions.edit_comparison import EditComparison, compare_edits
from lch_lens.circuits.interventions.edit_effects import side_effects
from lch_lens.circuits.mib_faithfulness import MibCurve, mib_curve
from lch_lens.circuits.tracing.graph import Graph
from lch_lens.circuits.tracing.prompt_tracing import trace
from lch_lens.circuits.unit_effects import Effects, effects
from lch_lens.reference.reference import Reference
from lch_lens.targets.direction import Direction
from lch_lens.tasks.task import Task

__all__ = [
    "Circuit",
    "Comparison",
    "Direction",
    "EditComparison",
    "Effects",
    "Explanation",
    "Graph",
    "MibCurve",
    "Reference",
    "Report",
    "SideEffects",
    "Task",
    "compare",
    "compare_edits",
    "effects",
    "find",
    "mib_curve",
    "side_effects",
    "trace",
]
