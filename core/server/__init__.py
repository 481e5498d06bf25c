"""The HTTP server process.

`launch` starts and stops it, `protocols` holds the routes, and `client` talks to the engine processes.
"""
