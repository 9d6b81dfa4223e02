"""Which neurons and heads make a model do a thing: their effects, and the smallest set that keeps the behaviour."""

from lch_lens.circuits.circuit import Circuit, Report
from lch_lens.circuits.explanation import Explanation
from lch_lens.circuits.fitting import find
from lch_lens.circuits.task import Task
from lch_lens.circuits.unit_effects import Effects, effects

__all__ = ["Circuit", "Effects", "Explanation", "Report", "Task", "effects", "find"]
