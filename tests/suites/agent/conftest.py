"""`cargo xtask test agent` runs these as root."""

import pytest
from provider import Provider
from rig import running_daemon


@pytest.fixture
def provider():
    return Provider()


@pytest.fixture
def daemon(provider):
    yield from running_daemon(provider.url)


@pytest.fixture
def box(daemon):
    return daemon.sandbox()
