import pytest

from tests.cells import execute
from tests.clusters import Cluster
from tests.waiting import until


@pytest.fixture
def served(cell):
    """A server for `cell`, which has taken its first sample."""
    with Cluster(cell.url) as cluster:
        cluster.server()
        until(lambda: execute(cell.url, "SELECT at FROM sample"))
        yield cluster
