"""What a backend, or one of its offers, needs on the host."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Library:
    """A distribution that must be installed."""

    name: str
    versions: str = ""
    """A PEP 440 range such as `>=0.6.7,<0.8`."""
    same_version_as: str | None = None
    """Another required distribution whose version this one must have, as prebuilt kernels match their library."""
    index_url: str | None = None
    """The package index that has it, if PyPI does not. A printed fix passes it to pip."""


@dataclass(frozen=True, slots=True)
class Tool:
    """A program that must be on the host, such as `nvcc`."""

    name: str
