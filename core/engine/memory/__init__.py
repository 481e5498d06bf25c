"""Memory that can be released and resumed at the same addresses, for `--enable-memory-saver`."""
