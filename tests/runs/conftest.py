import sys
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def use_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])


@pytest.fixture
def copy_path():
    """The path of a module in the working directory, which is unloaded afterwards."""
    yield Path("my_agent.py").resolve()
    sys.modules.pop("my_agent", None)
