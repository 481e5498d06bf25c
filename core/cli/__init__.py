"""The `core` command. Start at `main.py`. The flags of `serve` and `plan` are declared in `core.planning.settings`."""
