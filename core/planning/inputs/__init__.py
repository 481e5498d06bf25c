"""What the planner reads: installed plugins, the host, the checkpoint's metadata and the operator's files."""
