"""Running a model with a mask on its units.

Each unit takes the value ``b + k (a − b)``, where `a` is its live value, `b` is its baseline, and `k` is its entry of
the mask. So 1 keeps a unit, and 0 removes it. Every ablation, effect, circuit and edge is a metric of such passes, or
that metric's gradient in `k`.

A `Patcher` runs them. It is made of three parts, and any of them can be replaced: a `UnitSet` says which units there
are, a `Baseline` says what a removed unit becomes, and a `PatchBatch` has the inputs and the metric.
"""
