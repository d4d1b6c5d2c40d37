"""The SQLite format: the tables, and the statements of a commit."""

import sqlite3
from collections.abc import Sequence

from streamgraph.log._database import Entry
from streamgraph.log._format import KEYS_PER_RUN

APPLICATION_ID = int.from_bytes(b"SGRF")
VERSION = 1
PAGE_BYTES = 4096

SCHEMA = f"""
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {VERSION};
CREATE TABLE runs (
    number INTEGER PRIMARY KEY, id TEXT UNIQUE, graph TEXT, owner TEXT, created REAL,
    status TEXT, holder TEXT, archived INTEGER, cell BLOB
);
CREATE INDEX runs_by_age ON runs (created);
CREATE INDEX runs_by_status ON runs (status, created);
CREATE INDEX runs_by_owner ON runs (owner, created) WHERE owner IS NOT NULL;
CREATE INDEX runs_by_owner_and_status ON runs (owner, status, created) WHERE owner IS NOT NULL;
CREATE INDEX runs_by_holder ON runs (graph, holder) WHERE holder IS NOT NULL;
CREATE INDEX archived_runs ON runs (archived, created) WHERE archived;
CREATE TABLE labels (name TEXT, value TEXT, run INTEGER, PRIMARY KEY (name, value, run)) WITHOUT ROWID;
CREATE TABLE frames (key INTEGER PRIMARY KEY, cell BLOB);
CREATE TABLE blobs (number INTEGER PRIMARY KEY, digest BLOB UNIQUE, base BLOB, content BLOB);
CREATE INDEX blobs_by_base ON blobs (base) WHERE base IS NOT NULL;
CREATE TABLE links (run INTEGER, blob INTEGER, PRIMARY KEY (run, blob)) WITHOUT ROWID;
CREATE INDEX links_by_blob ON links (blob);
CREATE TABLE letters (id INTEGER PRIMARY KEY AUTOINCREMENT, run INTEGER, cell BLOB);
CREATE TABLE ledger (one INTEGER PRIMARY KEY, cell BLOB)
"""

_FIND = "SELECT number, cell FROM runs WHERE id = ?"


def append(sql: sqlite3.Connection, entries: Sequence[Entry], known: dict[str, tuple[int, bytes]]) -> set[str]:
    """`Database.write`, inside a transaction. `known` has the numbers and cells of runs that need not be read again."""
    found = [known.get(each.run) or sql.execute(_FIND, (each.run,)).fetchone() for each in entries]
    if stale := {
        each.run for each, row in zip(entries, found, strict=True) if each.expected != (row and (row[1] or b""))
    }:
        return stale
    cells: list[tuple[int, bytes]] = []
    for entry, row in zip(entries, found, strict=True):
        number = row[0] if row else _create(sql, entry)
        if entry.columns:
            known.pop(entry.run, None)
        else:
            known[entry.run] = row
        if row and (columns := entry.columns):
            changes = columns.status, columns.holder, columns.cell, number
            sql.execute("UPDATE runs SET status = ?, holder = ?, cell = ? WHERE number = ?", changes)
            if columns.holder is None:
                sql.execute("DELETE FROM letters WHERE run = ?", (number,))
        cells += enumerate(entry.cells, number * KEYS_PER_RUN + entry.index)
        for payload in entry.payloads:
            # The update mends a damaged copy, which a new run must not inherit.
            sql.execute(
                "INSERT INTO blobs VALUES (NULL, ?, ?, ?) ON CONFLICT (digest) DO UPDATE SET content = excluded.content"
                " WHERE base IS excluded.base AND content IS NOT excluded.content",
                payload,
            )
            sql.execute(
                "INSERT OR IGNORE INTO links SELECT ?, number FROM blobs WHERE digest = ?", (number, payload[0])
            )
        for letter in entry.letters:
            sql.execute("DELETE FROM letters WHERE id = ? AND run = ?", (letter, number))
    sql.executemany("REPLACE INTO frames VALUES (?, ?)", cells)
    return set()


def _create(sql: sqlite3.Connection, entry: Entry) -> int:
    assert entry.columns
    number = sql.execute(
        "INSERT INTO runs VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?)", (entry.run, *entry.columns)
    ).lastrowid
    assert number
    for label in entry.labels:
        sql.execute("INSERT INTO labels VALUES (?, ?, ?)", (*label, number))
    return number
