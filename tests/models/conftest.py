import contextlib

import pytest
from scripted_model import ScriptedModel


@pytest.fixture
def serve():
    """Starts scripted servers, which last as long as the test."""
    with contextlib.ExitStack() as stack:
        yield lambda script: stack.enter_context(ScriptedModel(script))
