"""A model with a mask on its units: each takes the value ``b + k (a − b)``, for its live value `a`, its baseline `b`
and its mask `k`. Every ablation, effect, circuit and edge is a metric of such passes, or its gradient in `k`.

A `Patcher` is made of three parts, and any of them can be replaced: a `UnitSet`, a `Baseline` and a `PatchBatch`.
"""
