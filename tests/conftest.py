import gc

import pytest
import torch
from hypothesis import settings

from tests.support.process_pool import ProcessPool

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")

# Test models are tiny, and test processes run side by side.
torch.set_num_threads(1)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    gc.disable()  # imports make millions of objects, and next to no garbage
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_unconfigure():
    gc.unfreeze()  # or Triton would report what was frozen as leaked


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def _isolate_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NEXUS_BENCH_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module", autouse=True)
def _freeze_garbage_collector():
    """The memory probe collects before each step, and would walk all that is imported by then."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def ranks(tmp_path_factory):
    pool = ProcessPool(tmp_path_factory.mktemp("ranks"))
    yield pool
    pool.close()
