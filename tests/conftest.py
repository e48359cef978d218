import hypothesis
import pytest

from support import Grid, Shell
from tuplegrid import Space
from tuplegrid.server.embedded import EmbeddedServer
from tuplegrid.server.state import StateFolder
from tuplegrid.testing import local_grid, local_server
from tuplegrid_space.keys import new_id

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session")
def url():
    with local_server() as url:
        yield url


@pytest.fixture(scope="module")
def compute():
    with local_grid() as space:
        yield space


@pytest.fixture
def own_server(tmp_path):
    """One that a test may kill. It comes back by itself."""
    with StateFolder(tmp_path / "server") as state, EmbeddedServer(state) as server:
        yield server


@pytest.fixture
def space(url):
    with Space.connect(new_id(), url) as space:
        yield space


@pytest.fixture
def other(url, space):
    """A second client of the same space."""
    with Space.connect(space.name, url) as other:
        yield other


@pytest.fixture
def grid(request, tmp_path):
    has_own = "own_server" in request.fixturenames
    grid = Grid(
        request.getfixturevalue("own_server").url if has_own else request.getfixturevalue("url"), tmp_path
    )
    yield grid
    grid.close()


@pytest.fixture
def shell(tmp_path):
    shell = Shell(tmp_path)
    yield shell
    shell.close()
