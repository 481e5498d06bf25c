import pytest

from tests.compat.support import RELEASES


@pytest.fixture(scope="module", params=RELEASES, ids=lambda each: each.name)
def release(request):
    """The folder of one release's snapshots."""
    return request.param
