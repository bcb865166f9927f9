import gc
import warnings
from itertools import count

import pytest

import raise_client
from support.processes import Server

POOLS = count()


@pytest.fixture(scope="module", autouse=True)
def collect_unclosed_files():
    """Dask and Parsl leave some files unclosed, which must not fail a later test."""
    yield
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        gc.collect()


@pytest.fixture(scope="package")
def service(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("service"), ["--learner", "off"])
    yield server
    server.kill()


@pytest.fixture
def pool():
    return f"pool/{next(POOLS)} é"


@pytest.fixture
def api(service, pool):
    with raise_client.Client(service.url, pool=pool, timeout=60) as client:
        yield client
