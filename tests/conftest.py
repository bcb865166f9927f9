import gc
import os

os.environ["OMP_NUM_THREADS"] = "1"  # Before NumPy loads, as the command line does.
# For its `sitecustomize`, which speeds up every process that a test starts.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [os.environ.get("PYTHONPATH"), f"{os.path.dirname(__file__)}/support/site"])
)

import shutil
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
from fastapi.testclient import TestClient
from hypothesis import settings

from service.api.app import create_app
from service.models.loading import Model
from service.models.pool_models import PoolModels
from service.settings import Settings
from service.storage.opening import open_store
from simulator_client.bench.harness.redis_servers import RedisServer
from support.processes import Server, dask_cluster

# The first compiles kernels that later ones would each compile at once, in several processes.
SLOWEST_FILES = (
    *("test_fast_simulator", "test_dask", "test_soak"),
    *("test_training", "test_live_service"),
    *("test_bench", "test_restarts", "test_console", "test_dispatch_learner", "test_dask_faults"),
    *("test_learner", "test_replicas", "test_store_faults", "test_kills", "test_backups"),
    *("test_snakemake", "test_snakemake_clusters", "test_memory_suite", "test_without_torch"),
)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

# A developer's own settings must not point a test at a real service or store.
for name in [name for name in os.environ if name.upper().startswith("RAISE_")]:
    del os.environ[name]
# Each server that is asked about a running workflow would start a process. Tests of forecasts,
# and of the console and commands that show them, turn them on again.
os.environ["RAISE_NO_FORECASTS"] = "1"


def pytest_collection():
    gc.disable()


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Run the slowest files first, so that no worker is left alone with one at the end."""
    places = {name: place for place, name in enumerate(SLOWEST_FILES)}
    items.sort(key=lambda item: places.get(item.path.stem, len(places)))


def pytest_collection_finish():
    """Keep the millions of imported objects out of every later run of the garbage collector."""
    gc.freeze()
    gc.set_threshold(20_000)
    gc.enable()


def require(program):
    """A test that needs a missing program skips, except in CI."""
    if not shutil.which(program):
        stop = pytest.fail if os.environ.get("REQUIRE_PROGRAMS") else pytest.skip
        stop(f"{program} is not installed")
    return shutil.which(program)


@pytest.fixture(scope="session")
def program():
    return require


@pytest.fixture(scope="session")
def shared():
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not (folder / "workflows").is_dir():
        pytest.skip("the public workflow files and reference figures are not in ../shared")
    return folder


@pytest.fixture
def forecasts(monkeypatch):
    monkeypatch.delenv("RAISE_NO_FORECASTS")


@pytest.fixture
def redis_server(tmp_path_factory):
    require("redis-server")
    server = RedisServer(tmp_path_factory.mktemp("redis"))
    yield server
    server.kill()


@pytest.fixture(params=["sqlite", "redis"])
def redis_url(request):
    """Runs a test on each store. None stands for SQLite."""
    return request.getfixturevalue("redis_server").url if request.param == "redis" else None


@pytest.fixture
def store_flags(redis_url):
    return ["--redis-url", redis_url] if redis_url else []


@pytest.fixture
def store(tmp_path, redis_url):
    """The one that this test's servers use."""
    with closing(open_store(tmp_path / "data", redis_url)) as store:
        yield store


@pytest.fixture
def pool_models(tmp_path, store):
    return PoolModels(tmp_path / "data", Model.load(), store)


@pytest.fixture(scope="module")
def dask_address(tmp_path_factory):
    """A scheduler and a worker as a user starts them, in a folder of their own."""
    with dask_cluster(tmp_path_factory.mktemp("dask")) as address:
        yield address


@pytest.fixture
def open_client(tmp_path):
    """The app in this process, with its learner off."""
    with ExitStack() as stack:
        yield lambda **changes: stack.enter_context(
            TestClient(create_app(Settings(data_dir=tmp_path, learner="off", **changes)))
        )


@pytest.fixture
def start_server(tmp_path):
    """Every server of a test has the same data folder."""
    servers = []

    def start(*arguments, port=0):
        servers.append(Server(tmp_path, arguments, port))
        return servers[-1]

    yield start
    for server in servers:
        server.kill()
