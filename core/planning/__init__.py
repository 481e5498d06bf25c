"""Turns settings, a checkpoint's metadata and a host into a `Plan`, or into the reasons for refusing them.

Start at `explain.planner.run_planner`. It reads what `inputs` provides, calls `solve.make_plan`, and searches for fixes
if there are problems. Planning loads no weights and imports no torch.

`estimate` predicts a plan's speed, and `search` uses that to choose among many plans.

To change the wording of a refusal, see the list in `problems.py`. Flags and their help are in `settings/`.
"""
