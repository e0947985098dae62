"""langchain-tests' suite, which `test_langgraph.py` runs and counts."""

import pytest
from langchain_tests.integration_tests import SandboxIntegrationTests
from turnpoint import Sandbox
from turnpoint.deepagents import SandboxBackend


class TestBackend(SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    def sandbox(self):
        with Sandbox.create(image="demo") as box:
            box.exec("ln -s python3 /usr/bin/python", check=True)
            # Root could read the file that it is to be denied.
            yield SandboxBackend(box, user="nobody")
