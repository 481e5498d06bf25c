"""Numeric argument types for argparse, with clear error messages."""

import math
import re
from argparse import ArgumentTypeError


def positive(text: str) -> int:
    """Parse a whole number above 0."""
    if not (number := whole(text)):
        raise ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return number


def whole(text: str) -> int:
    """Parse a whole number below a billion, which may have `,` or `_` between its thousands."""
    if not re.fullmatch(r"\d{1,3}([,_]?\d{3}){0,2}", text.strip()):
        raise ArgumentTypeError(f"{text!r} is not a whole number below a billion")
    return int(text.replace(",", ""))


def span(text: str) -> tuple[int, int]:
    """Parse a range such as `100-400`. A single number gives both ends."""
    first, dash, last = text.partition("-")
    ends = positive(first), positive(last if dash else first)
    if ends[0] > ends[1]:
        raise ArgumentTypeError(f"{text!r} must give the smaller number first")
    return ends


def amount(text: str) -> float:
    """Parse a finite number above 0."""
    if not 0 < (number := float(text)) < math.inf:
        raise ArgumentTypeError(f"{text!r} is not a number above 0")
    return number
