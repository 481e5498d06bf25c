"""Plans the optional features. Each module reads one feature's flags, and returns its needs, problems and notes."""
