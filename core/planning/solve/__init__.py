"""The planner proper: pure functions from the inputs to a `Plan`, or to all of its problems."""
