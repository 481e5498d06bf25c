"""Helpers for the tests that plant a fault in a plugin, and expect `core verify` to find it."""

from core.testing import verify

# Fewer claims make fewer cases.
NARROW = '{"float32", "float16", "bfloat16"}', '"float32"'
SMALL_HEADS = *NARROW, "head_dim=ANY", "head_dim=8", "kv_heads=ANY", "kv_heads=1"
LINEAR = "        return linear(x, matrix, bias)\n"


def failures(name, **selection):
    """Verify a backend that must fail. Returns each failed claim's values by name, and the simplest failure."""
    ((offer,),) = [report.offers for report in verify(name, **selection)]
    assert offer.failures
    return {claim.name: claim.values for claim in offer.claims if claim.status == "failed"}, offer.failures[0]


def failed_checks(failed):
    """Return the names of the failed claims that are checks, rather than values of a trait."""
    return {claim for claim, values in failed.items() if not values}
