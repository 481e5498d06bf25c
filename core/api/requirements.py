"""The libraries and programs that a backend, or one of its offers, requires on the host."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Library:
    """A Python distribution that must be installed."""

    name: str
    """The name of the distribution, as pip knows it."""
    versions: str = ""
    """The accepted versions, as a PEP 440 range such as `>=0.6.7,<0.8`. An empty string accepts any version."""
    same_version_as: str | None = None
    """The name of another required distribution whose version this one must equal.

    Use it for a package of prebuilt kernels that must match its library.
    """
    index_url: str | None = None
    """The URL of the package index that has the distribution, if PyPI does not. Suggested pip commands include it."""


@dataclass(frozen=True, slots=True)
class Tool:
    """A program that must be installed on the host, such as `nvcc`."""

    name: str
    """The name of the executable."""
