"""Chooses a backend for every site, and words why the others do not fit. Start at `negotiation`."""
