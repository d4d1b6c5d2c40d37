"""The store contract, kept in one SQLite file."""

from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from hashlib import sha256

from streamgraph.log._commit import Committer
from streamgraph.log._contract import Append, Frame, Letter, RunInfo, Store
from streamgraph.log._database import Database
from streamgraph.log._format import DOCUMENT, RUN, frame_keys
from streamgraph.log._frames import Frames
from streamgraph.log._runs import Row, Runs
from streamgraph.vocabulary.errors import RunNotFound, StoreDamaged, StoreError

_LETTERS = "SELECT letters.id, letters.cell, runs.cell FROM letters CROSS JOIN runs ON number = run"


class SqliteStore(Store):
    def __init__(self, address: str, *, write: bool) -> None:
        self._db = Database(address, write=write)
        self._runs = Runs(self._db)
        self._committer = Committer(self._db, self._runs)
        self._data_version = self._db.value("PRAGMA data_version")
        self.host = self._db.host

    def commit(self, appends: Sequence[Append]) -> set[str]:
        return self._committer.commit(appends)

    def claim(self, run: str) -> int | None:
        with self._db.writing():
            row = self._runs.find(run)
            if row.info.ended is not None or row.info.coordinator in self.live_hosts() - {self.host}:
                return None
            row.info.epoch += 1
            row.info.coordinator, row.info.parked = self.host, None
            self._update(row)
        return row.info.epoch

    def release(self, run: str, epoch: int, parked: str | None = None) -> None:
        with self._db.writing():
            row = self._runs.find(run)
            if (row.info.coordinator, row.info.epoch) == (self.host, epoch):
                row.info.coordinator, row.info.parked = None, parked
                self._update(row)

    def info(self, run: str) -> RunInfo:
        return self._without_dead_hosts([self._runs.find(run).info])[0]

    def runs(
        self,
        *,
        status: str | None = None,
        owner: str | None = None,
        labels: Mapping[str, str] | None = None,
        archived: bool | None = False,
        limit: int | None = None,
    ) -> list[RunInfo]:
        columns = {"status": status, "owner": owner, "archived": archived}
        return self._without_dead_hosts(self._runs.matching(columns, labels or {}, limit))

    def orphans(self, graphs: Collection[str]) -> list[RunInfo]:
        # The second look at the hosts spares the runs of one that arrived after the first.
        unheld = self._without_dead_hosts(self._runs.unheld(graphs, self.live_hosts()))
        orphans = (info for info in unheld if info.coordinator is None and not info.imported)
        return sorted(orphans, key=lambda info: info.created)

    def frames(self, run: str, after: int = 0) -> Iterator[Frame]:
        try:
            yield from Frames(self._db, self._runs.find(run)).read(after)
        except StoreDamaged:
            self._runs.find(run)  # A run that was deleted meanwhile is not found, rather than damaged.
            raise

    def blob(self, digest: bytes) -> bytes:
        content = self._db.value("SELECT CAST(content AS BLOB) FROM blobs WHERE digest = ?", digest)
        if not isinstance(content, bytes) or sha256(content).digest() != digest:
            raise self._db.damaged(f"payload {digest.hex()} is missing or altered")
        return content

    def post(self, run: str, body: bytes) -> int:
        with self._db.writing():
            number, info = self._runs.find(run)
            cell = DOCUMENT.seal(body, run) if info.ended is None else None
            letter = self._db.sql.execute("INSERT INTO letters VALUES (NULL, ?, ?)", (number, cell)).lastrowid
            assert letter is not None
            if cell is None:  # The row was only there to use up an id.
                self._db.sql.execute("DELETE FROM letters WHERE id = ?", (letter,))
        return letter

    def letters(self) -> list[Letter]:
        # A damaged letter is left for `verify` to report. Raising here would block every other run's controls.
        rows = self._db.rows(f"{_LETTERS} WHERE holder = ? ORDER BY letters.id", self.host)
        return [letter for row in rows if (letter := _letter(*row))]

    def pending(self, letter: int) -> bool:
        return bool(self._db.rows("SELECT 1 FROM letters WHERE id = ?", letter))

    def changed(self) -> bool:
        before, self._data_version = self._data_version, self._db.value("PRAGMA data_version")
        return bool(before != self._data_version)

    def ledger(self) -> bytes | None:
        for (cell,) in self._db.rows("SELECT cell FROM ledger"):
            if (document := DOCUMENT.unseal(cell)) is None:
                raise self._db.damaged("the ledger of shared pools does not match its checksum")
            return document
        return None

    def update_ledger(self, change: Callable[[bytes | None, set[str]], bytes | None]) -> None:
        with self._db.writing():
            if (document := change(self.ledger(), self.live_hosts())) is not None:
                self._db.sql.execute("REPLACE INTO ledger VALUES (1, ?)", (DOCUMENT.seal(document),))

    def live_hosts(self) -> set[str]:
        with self._db.reading():
            return self._db.hosts.live()

    def archive(self, runs: Collection[str]) -> None:
        with self._db.writing():
            for row in map(self._runs.find, runs):
                row.info.archived = True
                self._update(row)

    def delete(self, runs: Collection[str]) -> None:
        if not runs:
            return
        sql = self._db.sql
        with self._db.writing():
            for row in map(self._runs.find, dict.fromkeys(runs)):
                if row.info.imported and row.info.coordinator in self.live_hosts():
                    raise StoreError(f"run {row.info.id!r} is being imported, so nothing was deleted.")
                if row.info.ended is None and not row.info.imported:
                    raise StoreError(f"run {row.info.id!r} has not ended, so nothing was deleted. Stop it first.")
                keys = frame_keys(row.number)
                sql.execute("DELETE FROM frames WHERE key >= ? AND key < ?", (keys.start, keys.stop))
                sql.execute(
                    "DELETE FROM blobs WHERE number IN (SELECT blob FROM links WHERE run = ?1)"
                    " AND NOT EXISTS (SELECT 1 FROM links WHERE blob = number AND run != ?1)",
                    (row.number,),
                )
                sql.execute("DELETE FROM links WHERE run = ?", (row.number,))
                self._runs.delete(row)
        try:
            self._db.scrub()
        except StoreError as error:
            raise StoreError(f"the runs were deleted, but traces stay until the next deletion: {error}") from error

    def verify(self) -> list[str]:
        problems: list[str] = []

        @contextmanager
        def noting() -> Iterator[None]:
            try:
                yield
            except (StoreDamaged, RunNotFound) as error:
                problems.append(str(error))

        def note(what: str) -> None:
            problems.append(str(self._db.damaged(what)))

        # One snapshot, or a run that is deleted meanwhile would look like damage.
        with noting(), self._db.snapshot():
            with noting():
                for (report,) in self._db.rows("SELECT CAST(integrity_check AS BLOB) FROM pragma_integrity_check"):
                    if report != b"ok":
                        note(f"SQLite reports {report.decode(errors='replace')!r}")
            with noting():
                for info in self.runs(archived=None):
                    with noting():
                        deque(self.frames(info.id), maxlen=0)
                        if not self._runs.is_searchable(info.id):
                            note(f"searches may miss run {info.id!r}")
            with noting():
                for (digest,) in self._db.rows("SELECT ifnull(CAST(digest AS BLOB), x'') FROM blobs"):
                    with noting():
                        self.blob(digest)
            with noting():
                if lost := self._db.value("SELECT count(*) FROM links WHERE blob NOT IN (SELECT number FROM blobs)"):
                    note(f"{lost} of the payloads that runs refer to are missing")
                for row in self._db.rows(_LETTERS):
                    if not _letter(*row):
                        note(f"letter {row[0]} does not match its checksum")
            self.ledger()
        return list(dict.fromkeys(problems))

    def close(self) -> None:
        self._db.close()

    def _update(self, row: Row) -> None:
        self._runs.update(row)
        self._committer.forget(row.info.id)

    def _without_dead_hosts(self, infos: list[RunInfo]) -> list[RunInfo]:
        if held := [info for info in infos if info.coordinator]:
            live = self.live_hosts()
            for info in held:
                if info.coordinator not in live:
                    info.coordinator = None
        return infos


def _letter(number: int, cell: object, run_cell: object) -> Letter | None:
    if (info := RUN.unseal(run_cell)) and (body := DOCUMENT.unseal(cell, info.id)) is not None:
        return Letter(number, info.id, body)
    return None
