"""Turns the parallelism flags into a layout of ranks, and into the shapes that one rank holds."""
