"""The agent that merges patches into a workspace.

All merging happens in an index, where a patch that conflicts is simply dropped. The folder is written once, at the
end, after a checkpoint of what each file was and will be. An attempt that finds a checkpoint takes back, in the index,
the files that were already written, and merges again: no patch lands twice, and no edit made meanwhile is lost.
"""

import re
from collections.abc import Iterable
from typing import Any

import msgspec

from streamgraph.runtimes import BlockingContext, agent
from streamgraph.vocabulary.outcomes import Outcome, Patched, Verified
from streamgraph.workspaces._folders import locked, repository_of
from streamgraph.workspaces._git import Entry, GitRefused, Index, WorkspaceError, explained, split
from streamgraph.workspaces._scratch import Scratch, temporary_folder
from streamgraph.workspaces._writing import Unwritable, files_at, write_files

_FILE_HEADER = re.compile(rb"^(?=diff --git )", re.MULTILINE)  # Every line of content has a prefix, so none matches.
_APPLY = ("apply", "--cached", "--whitespace=nowarn")

_Judged = Patched[Any] | Verified[Patched[Any]]
_Result = _Judged | Outcome[_Judged]


class Conflict(msgspec.Struct, frozen=True):
    """A patch of which nothing was applied. `index` is its place among the merge's values."""

    index: int
    files: list[str]
    reason: str


class Merge(msgspec.Struct, frozen=True):
    """Every result's value in input order, the indexes of those whose patch is in, and the files that this changed."""

    values: list[Any]
    applied: list[int]
    files: list[str]
    conflicts: list[Conflict]


class _Change(msgspec.Struct, frozen=True):
    name: str
    before: Entry | None
    after: Entry | None


class _Journal(msgspec.Struct, frozen=True):
    changes: list[_Change]
    originals: bytes  # A git pack of the files as they were before.


class _Refused(Exception):
    def __init__(self, files: Iterable[str], reason: str) -> None:
        super().__init__(reason)
        self.files = sorted(files)


@agent(effect="idempotent")
def merge_patches(ctx: BlockingContext, *results: _Result | list[_Result]) -> Merge:
    """Apply the patches of work done in private copies to the workspace, in order, and report those that conflict."""
    if ctx.workspace is None or ctx.workspace_access == "read":
        raise WorkspaceError(f"{ctx.operator!r} has nowhere to merge; give it workspace={{name: ..., access: write}}")
    folder = ctx.workspace.resolve()
    offers = [_offer(each) for result in results for each in (result if isinstance(result, list) else [result])]
    patched = [each for each, _ in offers]
    with (
        explained(f"patches cannot be merged into {str(folder)!r}"),
        locked(folder, exclusive=True),
        Scratch(temporary_folder()) as home,
    ):
        index = Index(home / "index", repository_of(folder))
        journal: _Journal | None = ctx.restore(_Journal)
        earlier = journal.changes if journal else []
        names = files_at(folder, [change.name for change in earlier])
        conflicts = {place: Conflict(place, [], reason) for place, (_, reason) in enumerate(offers) if reason}
        for place, each in enumerate(patched):
            try:
                names |= files_at(folder, _names_in(index, each.patch))
            except Unwritable as error:
                conflicts[place] = Conflict(place, [error.name], str(error))
            except GitRefused as error:
                conflicts[place] = Conflict(place, [], f"it is not a patch: {error}")
        index.read(folder, names)
        found = index.entries()
        merged = original = _rewind(index, found, journal) if journal else found

        for place, each in enumerate(patched):
            ctx.heartbeat()
            if each.patch and place not in conflicts:
                try:
                    merged = _apply(index, merged, each.patch)
                except _Refused as error:
                    conflicts[place] = Conflict(place, error.files, str(error))
                    index.hold(merged)

        files = _differing(original, merged)
        if unwritten := _differing(found, merged):
            changes = [_Change(name, original.get(name), merged.get(name)) for name in files]
            ctx.checkpoint(_journal(index, earlier + changes))
            write_files(index, folder, unwritten)
    applied = [place for place in range(len(patched)) if place not in conflicts]
    return Merge([each.value for each in patched], applied, files, [conflicts[place] for place in sorted(conflicts)])


def _offer(result: _Result) -> tuple[Patched[Any], str | None]:
    """A result's value with what is to be applied of it, and the reason if it is held back."""
    if isinstance(result, Outcome):
        if result.value is None:
            return Patched(None, b""), f"its work ended as {result.status}" + f": {result.error}" * bool(result.error)
        result = result.value
    if isinstance(result, Verified):
        if result.verdict != "pass":
            return Patched(result.artifact.value, b""), f"its verdict is {result.verdict}"
        result = result.artifact
    return result, None


def _names_in(index: Index, patch: bytes) -> set[str]:
    """The paths that a patch touches. The old name of a renamed file shows only in reverse."""
    listings = (index.run("apply", "--numstat", "-z", *way, input=patch) for way in ((), ("--reverse",)) if patch)
    return {row.split("\t", 2)[2] for listing in listings for row in split(listing)}


def _apply(index: Index, entries: dict[str, Entry], patch: bytes) -> dict[str, Entry]:
    """Apply a patch to the index, which holds `entries`, and give what it holds then."""
    if _attempt(index, patch, "--3way"):
        # git names the files at fault only in prose, and fails on a deletion or a rename that is already made.
        needed, failing = [], []
        for part in filter(None, _FILE_HEADER.split(patch)):
            index.hold(entries)
            if _attempt(index, part, "--3way"):
                index.hold(entries)
                if not _attempt(index, part, "--reverse", "--check"):
                    continue
                failing.append(part)
            needed.append(part)
        index.hold(entries)
        if needed and (refusal := _attempt(index, b"".join(needed), "--3way")):
            raise _Refused(_names_in(index, b"".join(failing) or patch), refusal)
    merged = index.entries()
    if submodules := [name for name, entry in merged.items() if entry.startswith("160000")]:
        raise _Refused(submodules, "a patch cannot add a submodule")
    return merged


def _attempt(index: Index, patch: bytes, *options: str) -> str | None:
    """Why git refuses the patch, if it does."""
    try:
        index.run(*_APPLY, *options, input=patch)
    except GitRefused as error:
        return str(error)
    return None


def _differing(old: dict[str, Entry], new: dict[str, Entry]) -> list[str]:
    return sorted({name for name, _ in old.items() ^ new.items()})


def _journal(index: Index, changes: list[_Change]) -> _Journal:
    ids = "".join(f"{change.before.split()[1]}\n" for change in changes if change.before)
    return _Journal(changes, index.run("pack-objects", "--stdout", "--quiet", input=ids.encode()))


def _rewind(index: Index, found: dict[str, Entry], journal: _Journal) -> dict[str, Entry]:
    """Put the index back to what the folder would hold if no earlier attempt had written to it."""
    index.run("unpack-objects", "-q", input=journal.originals)
    written = {change.name: change.before for change in journal.changes if found.get(change.name) == change.after}
    index.hold({name: entry for name, entry in {**found, **written}.items() if entry})
    return index.entries()
