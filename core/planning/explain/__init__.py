"""Runs the planner and explains its result: reports, fixes, saved plans and their differences."""
