"""Hypothesis and garbage collector settings, and fixtures for resources outside the repository."""

import gc
import os
import shutil

import hypothesis
import pytest
from reference import SHARED_DATA_DIRECTORY

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25)
hypothesis.settings.load_profile("seeded")

# The number of allocations between garbage collections. At Python's default of 2,000, scanning the
# graphs that PyTensor and Numba keep alive takes 7% of the tests' CPU time.
GARBAGE_COLLECTION_THRESHOLD = 50_000
gc.set_threshold(GARBAGE_COLLECTION_THRESHOLD)


def skip_or_fail(resource_name):
    """Skip the current test because a resource is unavailable, or fail it if `CI` is set."""
    message = f"{resource_name} is missing"
    if os.environ.get("CI"):
        pytest.fail(message)
    pytest.skip(message)


@pytest.fixture(scope="session")
def chromium_path():
    """Return the path of the Chromium executable."""
    return shutil.which("chromium") or skip_or_fail("Chromium")


@pytest.fixture(scope="session")
def shared_data_directory():
    """Return the directory of the public data sets."""
    if not SHARED_DATA_DIRECTORY.is_dir():
        skip_or_fail("../shared/data")
    return SHARED_DATA_DIRECTORY
