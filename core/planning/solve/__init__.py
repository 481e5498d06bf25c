"""The planning logic: pure functions from the inputs to a `Plan`, or to all of its problems. Start at `make_plan`."""
