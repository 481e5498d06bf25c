"""The commands that work on backends and take no model: `core plugins`, `core new-plugin` and `core verify`."""
