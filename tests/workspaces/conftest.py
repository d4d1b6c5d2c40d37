import tempfile

import pytest
from workspaces.folders import LINES, commit, git, put

from streamgraph.workspaces import Copies


@pytest.fixture(autouse=True)
def temp(tmp_path, monkeypatch):
    """Where copies go. The user's git configuration is `gitconfig` beside it."""
    path = tmp_path / "temp"
    path.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(path))
    monkeypatch.setenv("TMPDIR", str(path))
    (tmp_path / "gitconfig").write_text("[user]\nname = test\nemail = test@example.invalid\n")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))
    return path


@pytest.fixture
def folder(tmp_path):
    return put(tmp_path / "project", {"a.txt": LINES, "b.txt": "b\n", "src/c.txt": "c\n", ".gitignore": "*.log\n"})


@pytest.fixture
def repo(folder):
    git(folder, "init", "-b", "main")
    commit(folder)
    return folder


@pytest.fixture
def copies():
    copies = Copies()
    yield copies
    copies.close()
