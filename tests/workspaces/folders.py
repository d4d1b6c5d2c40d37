"""Making and comparing folders."""

import os
import subprocess
from pathlib import Path

import streamgraph as sg

LINES = "".join(f"line {number}\n" for number in range(1, 21))
WRITE = {"name": "project", "access": "write"}


def git(folder, *arguments, input=None):
    return subprocess.run(["git", "-C", folder, *arguments], input=input, capture_output=True, check=True).stdout


def commit(folder):
    git(folder, "add", "-A")
    git(folder, "commit", "-m", "work")


def put(folder, files):
    """None deletes a file, and a path makes a link."""
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            path.unlink()
        elif isinstance(content, Path):
            path.symlink_to(content)
        else:
            path.write_bytes(os.fsencode(content))
    return folder


def contents(folder, skip=".git"):
    """Each link's target, and each file's bytes and whether it is executable."""
    return {
        str(path.relative_to(folder)): path.readlink() if path.is_symlink() else (path.read_bytes(), _runs(path))
        for path in folder.rglob("*")
        if skip not in path.parts and (path.is_symlink() or path.is_file())
    }


def _runs(path):
    return bool(path.stat().st_mode & 0o100)


def patch_of(copies, folder, files):
    copy = copies.make(folder)
    put(copy.path, files)
    return copy.patch()


def merging():
    g = sg.Graph("merging")
    g.output = g.task("merge", sg.merge_patches, g.input, workspace=WRITE)
    return g


async def merge(db, folder, *patches):
    async with sg.Host(db, workspaces={"project": folder}) as host:
        run = await host.start(merging(), [sg.Patched(place, patch) for place, patch in enumerate(patches)])
        return await run.result()
