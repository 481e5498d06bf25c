"""The version of core, apart from the `core` package so that the modules which that package exports can import it."""

__version__ = "0.2.0.dev0"
