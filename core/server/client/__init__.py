"""The HTTP process's client of the engine: submits requests, routes them to ranks and collects their output."""
