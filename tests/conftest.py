"""Skips GPU tests where there is no GPU, and keeps the tests' builds out of the user's cache."""

import os
from pathlib import Path

import pytest

os.environ.setdefault("SHOAL_CACHE_DIR", str(Path(__file__).parent.parent / ".cache" / "shoal"))
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

from shoal import _devices


def pytest_collection_modifyitems(items):
    if _devices.parse(None)[0].is_gpu:
        return
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
