"""Running git, and an index of our own in which files are exactly their bytes.

No call runs a hook or heeds a `GIT_*` variable that names another repository. The user's configuration counts only in
questions about their repository, such as what it ignores: it never shapes a patch.
"""

import os
import subprocess
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from streamgraph.vocabulary.errors import StreamgraphError

Entry = str  # A file's mode and object id, with a space between.

_ALWAYS = ("-c", f"core.hooksPath={os.devnull}", "-c", "core.fsmonitor=false")
_CONFIG_FILES = ("GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM", "GIT_CONFIG_NOSYSTEM")
_UNCONFIGURED = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
_VERBATIM = "* -text -eol -ident -filter -working-tree-encoding !diff !merge\n"  # It outranks any .gitattributes.


class WorkspaceError(StreamgraphError):
    """A workspace cannot be copied, read or written."""


class GitRefused(WorkspaceError):
    """git ran and failed. The message is its own."""


@contextmanager
def explained(failure: str) -> Iterator[None]:
    """Say what was being done when git or the file system failed."""
    try:
        yield
    except (WorkspaceError, OSError) as error:
        raise WorkspaceError(f"{failure}: {error}") from error


def git(folder: Path, *arguments: str | Path, input: bytes = b"", configured: bool = True) -> bytes:
    env = {name: text for name, text in os.environ.items() if not name.startswith("GIT_") or name in _CONFIG_FILES}
    try:
        done = subprocess.run(
            ["git", "-C", folder, *_ALWAYS, *arguments],
            input=input,
            env=env if configured else env | _UNCONFIGURED,
            capture_output=True,
            start_new_session=True,  # Ctrl-C is for the host, which lets work finish.
        )
    except FileNotFoundError:
        raise WorkspaceError("git is not on the PATH; install git 2.34 or later") from None
    if done.returncode:
        raise GitRefused(done.stderr.decode(errors="replace").strip() or f"git ended with status {done.returncode}")
    return done.stdout


def ask(folder: Path, *arguments: str) -> str | None:
    """The answer to a question for which git fails to say no."""
    try:
        return os.fsdecode(git(folder, *arguments)).removesuffix("\n")
    except GitRefused:
        return None


def split(output: bytes) -> list[str]:
    return os.fsdecode(output).split("\0")[:-1]


def joined(lines: Iterable[str]) -> bytes:
    return os.fsencode("".join(f"{line}\0" for line in lines))


class Index:
    """A bare repository at `home`, of which only the index and the objects are used."""

    def __init__(self, home: Path, lender: Path | None) -> None:
        """It reads the objects of the repository at `lender`, to store less and to find the bases of merges."""
        self.home = home
        hashing = ask(lender, "rev-parse", "--show-object-format") if lender else "sha1"
        git(home.parent, "init", "--bare", "--template=", f"--object-format={hashing}", home, configured=False)
        (home / "info").mkdir()
        (home / "info/attributes").write_text(_VERBATIM)
        if lender:
            (home / "objects/info/alternates").write_bytes(os.fsencode(git_path(lender, "objects")))

    def run(self, *arguments: str, input: bytes = b"", folder: Path | None = None) -> bytes:
        tree = [f"--work-tree={folder}"] if folder else []
        return git(folder or self.home, f"--git-dir={self.home}", *tree, *arguments, input=input, configured=False)

    def read(self, folder: Path, names: Iterable[str]) -> None:
        """Hold just these files of the folder."""
        self.run("read-tree", "--empty")
        self.run("update-index", "--add", "--remove", "-z", "--stdin", input=joined(sorted(names)), folder=folder)

    def write(self, folder: Path, names: Iterable[str]) -> None:
        self.run("checkout-index", "-z", "--stdin", input=joined(names), folder=folder)

    def tree(self) -> str:
        return self.run("write-tree").decode().strip()

    def entries(self) -> dict[str, Entry]:
        rows = (row.split("\t", 1) for row in split(self.run("ls-files", "--stage", "-z")))
        return {name: fields.rpartition(" ")[0] for fields, name in rows}

    def hold(self, entries: Mapping[str, Entry]) -> None:
        self.run("read-tree", "--empty")
        self.run("update-index", "-z", "--index-info", input=joined(f"{it}\t{name}" for name, it in entries.items()))


def git_path(repository: Path, name: str) -> Path:
    return repository / os.fsdecode(git(repository, "rev-parse", "--git-path", name)).removesuffix("\n")
