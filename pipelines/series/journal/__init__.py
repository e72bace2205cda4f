"""A series' journal: all that has happened to it, from which alone its next step follows.

Read in this order: `entries`, `state` (the fold), `steps` (what comes next), `alerts`, and `following` (the registry).
Those are pure: no model, no file and no clock. `storage` keeps the entries. `series/running` runs a step.
"""
