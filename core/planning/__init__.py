"""From settings, a checkpoint's metadata and a host to a Plan, or to the reasons why there is none."""
