"""The HTTP process: routes, and the link to the engine process."""
