import os
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import zenjit as zj
from tests.support.internals import ALL_TIERS, SHAPED_TIERS, TIERS, publish_options

# Tests keep their kernels apart from the user's. Entries are named by content, so runs can share them.
os.environ.setdefault("ZENJIT_CACHE_DIR", str(Path(tempfile.gettempdir()) / f"zenjit-test-kernels-{os.getuid()}"))

settings.register_profile(
    "zenjit", derandomize=True, deadline=None, max_examples=40, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("zenjit")


def pytest_collection_modifyitems(items):
    """A test on any tier but this CPU's best is slow, since few others share its kernels."""
    others = {*TIERS, *ALL_TIERS} - {zj.available_isas()[-1]}
    for item in items:
        given = item.callspec.params.values() if hasattr(item, "callspec") else ()
        if any(isinstance(value, str) and value in others for value in given):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def options_as_published():
    yield
    publish_options()


@pytest.fixture(params=ALL_TIERS)
def isa(request):
    """Runs the test on every tier this CPU has, and emulates the richest one if it lacks that."""
    with zj.options(isa=ALL_TIERS[request.param]):
        yield ALL_TIERS[request.param]


@pytest.fixture(params=SHAPED_TIERS)
def vector_width(request):
    """Runs the test on one tier of each vector width, for kernels that use nothing else of a tier."""
    with zj.options(isa=ALL_TIERS[request.param]):
        yield ALL_TIERS[request.param]


@pytest.fixture
def rng():
    return np.random.default_rng(0)
