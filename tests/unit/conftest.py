import sys

import pytest


@pytest.fixture(autouse=True)
def without_torch(monkeypatch):
    """This tier stays quick only while nothing in it imports torch."""
    monkeypatch.setitem(sys.modules, "torch", None)
