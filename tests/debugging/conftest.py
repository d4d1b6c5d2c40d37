from contextlib import ExitStack

import pytest

import streamgraph as sg


@pytest.fixture
def read(db):
    """Gives a stored run by id."""
    with ExitStack() as stores:
        yield lambda id="r", db=db: stores.enter_context(sg.open(db))[id]
