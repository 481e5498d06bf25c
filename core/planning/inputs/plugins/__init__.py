"""The installed plugins and what they declare. Start at `registry`."""
