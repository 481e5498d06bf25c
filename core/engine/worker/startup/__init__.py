"""Turns a Plan into a running engine on one rank. Start at `build`."""
