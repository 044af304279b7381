"""The placements, in a SQLite file that several processes may share."""

import asyncio
import contextlib
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, TypeVar

import orjson

from extender.machines.proxmox.errors import Unavailable
from extender.machines.proxmox.placement import Placement, Stage

T = TypeVar("T")

APPLICATION_ID = int.from_bytes(b"kpex")
LOCK_TIMEOUT = 10.0
LONGEST_REST = 30 * 86_400
MIGRATIONS = [
    """CREATE TABLE placements (
        serial INTEGER PRIMARY KEY AUTOINCREMENT,
        cluster TEXT NOT NULL,
        name TEXT NOT NULL,
        node TEXT NOT NULL,
        vmid INTEGER NOT NULL,
        storage TEXT NOT NULL,
        needs TEXT NOT NULL,
        created REAL NOT NULL,
        expires REAL NOT NULL,
        stage TEXT NOT NULL,
        UNIQUE (cluster, name),
        UNIQUE (cluster, vmid)
    )""",
    """CREATE TABLE vmids (
        cluster TEXT NOT NULL,
        vmid INTEGER NOT NULL,
        freed REAL, -- Null while a guest has it.
        PRIMARY KEY (cluster, vmid)
    )""",
    "ALTER TABLE placements ADD COLUMN linked_clone INTEGER NOT NULL DEFAULT 0",
    """CREATE TABLE disks (
        cluster TEXT NOT NULL,
        vmid INTEGER NOT NULL,
        fingerprint TEXT NOT NULL,
        read_at REAL NOT NULL,
        sizes TEXT NOT NULL,
        PRIMARY KEY (cluster, vmid)
    )""",
]
"""A file's schema version is how many of these it has had. Append, and never edit."""


class VmidTable:
    """The vmids that are or lately were in use, so that we know which to rest."""

    def __init__(self, database: sqlite3.Connection, cluster: str) -> None:
        self._database = database
        self._cluster = cluster

    def in_use(self) -> set[int]:
        query = "SELECT vmid FROM vmids WHERE cluster = ? AND freed IS NULL"
        return {vmid for (vmid,) in self._database.execute(query, [self._cluster])}

    def used_since(self, moment: float) -> set[int]:
        query = "SELECT vmid FROM vmids WHERE cluster = ? AND (freed IS NULL OR freed > ?)"
        return {vmid for (vmid,) in self._database.execute(query, [self._cluster, moment])}

    def mark(self, vmids: Iterable[int], freed: float | None) -> None:
        rows = [(self._cluster, vmid, freed) for vmid in vmids]
        self._database.executemany("REPLACE INTO vmids VALUES (?, ?, ?)", rows)
        if freed is not None:
            self._database.execute("DELETE FROM vmids WHERE freed < ?", [freed - LONGEST_REST])


class DiskRecord(NamedTuple):
    fingerprint: str
    """How the inventory showed the guest when its configuration was read."""
    read_at: float
    sizes: Mapping[str, int]
    """By storage."""


class DiskTable:
    """A cache of the sizes in guests' configurations."""

    def __init__(self, database: sqlite3.Connection, cluster: str) -> None:
        self._database = database
        self._cluster = cluster

    def all(self) -> dict[int, DiskRecord]:
        query = "SELECT vmid, fingerprint, read_at, sizes FROM disks WHERE cluster = ?"
        return {
            vmid: DiskRecord(fingerprint, read_at, orjson.loads(sizes))
            for vmid, fingerprint, read_at, sizes in self._database.execute(query, [self._cluster])
        }

    def update(self, new: Mapping[int, DiskRecord], gone: Iterable[int]) -> None:
        rows = [
            (self._cluster, vmid, each.fingerprint, each.read_at, orjson.dumps(each.sizes).decode())
            for vmid, each in new.items()
        ]
        self._database.executemany("REPLACE INTO disks VALUES (?, ?, ?, ?, ?)", rows)
        delete = "DELETE FROM disks WHERE cluster = ? AND vmid = ?"
        self._database.executemany(delete, [(self._cluster, vmid) for vmid in gone])


class PlacementTable:
    """One cluster's placements, within one transaction."""

    def __init__(self, database: sqlite3.Connection, cluster: str) -> None:
        self._database = database
        self._cluster = cluster
        self.vmids = VmidTable(database, cluster)
        self.disks = DiskTable(database, cluster)

    def all(self) -> list[Placement]:
        """All but the lapsed ones."""
        return self._where("stage != ?")

    def lapsed(self) -> list[Placement]:
        return self._where("stage = ?")

    def _where(self, compared_to_lapsed: str) -> list[Placement]:
        rows = self._database.execute(
            "SELECT name, node, vmid, storage, needs, created, expires, stage, serial, "
            f"linked_clone FROM placements WHERE cluster = ? AND {compared_to_lapsed} "
            "ORDER BY serial",
            [self._cluster, Stage.LAPSED],
        )
        return [
            Placement(
                name,
                node,
                vmid,
                storage,
                orjson.loads(needs),
                made,
                end,
                Stage(stage),
                serial,
                bool(linked),
            )
            for name, node, vmid, storage, needs, made, end, stage, serial, linked in rows
        ]

    def add(self, new: Placement) -> int:
        """Returns its serial. It replaces any lapsed placement with its name or its vmid."""
        self._database.execute(
            "DELETE FROM placements WHERE cluster = ? AND stage = ? AND (name = ? OR vmid = ?)",
            [self._cluster, Stage.LAPSED, new.name, new.vmid],
        )
        where, needs = (new.name, new.node, new.vmid, new.storage), orjson.dumps(new.needs).decode()
        serial: int = self._database.execute(
            "INSERT INTO placements VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?) RETURNING serial",
            [self._cluster, *where, needs, new.created, new.expires, new.stage, new.linked_clone],
        ).fetchall()[0][0]
        return serial

    def advance(self, old: Placement, new: Placement | None) -> None:
        """Does nothing if someone with a later view has moved it on, or renewed it, meanwhile."""
        unchanged = "WHERE serial = ? AND stage = ? AND node = ? AND expires = ?"
        values = [old.serial, old.stage, old.node, old.expires]
        if not new:
            self._database.execute(f"DELETE FROM placements {unchanged}", values)
        elif new != old:
            change = f"UPDATE placements SET stage = ?, node = ?, expires = ? {unchanged}"
            self._database.execute(change, [new.stage, new.node, new.expires, *values])

    def take_back(self, new: Placement, replaced: Placement | None) -> None:
        """Undoes `add`, unless its guest has been seen. `replaced` is the name's lapsed one."""
        delete = "DELETE FROM placements WHERE serial = ? AND stage = ?"
        if self._database.execute(delete, [new.serial, Stage.HELD]).rowcount and replaced:
            with contextlib.suppress(sqlite3.IntegrityError):  # Its vmid has gone to another.
                self.add(replaced)

    def remove(self, name: str, now: float) -> bool:
        query = "DELETE FROM placements WHERE cluster = ? AND name = ? RETURNING vmid"
        freed = [vmid for (vmid,) in self._database.execute(query, [self._cluster, name])]
        self.vmids.mark(freed, now)
        return bool(freed)


class StateFile:
    """Everything here raises Unavailable."""

    def __init__(self, path: Path) -> None:
        self._path = path
        # SQLite makes its own waiters poll, so those in this process queue here.
        self._turn = asyncio.Lock()
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise Unavailable(f"cannot use state file {path}: {error.strerror}") from error
        with self._transaction() as database:
            self._migrate(database)

    async def use(self, cluster: str, work: Callable[[PlacementTable], T]) -> T:
        """The work runs alone among all processes, and is on disk when this returns."""

        def in_transaction() -> T:
            with self._transaction() as database:
                return work(PlacementTable(database, cluster))

        async with self._turn:
            return await asyncio.to_thread(in_transaction)

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            opened = sqlite3.connect(self._path, timeout=LOCK_TIMEOUT, isolation_level=None)
            with contextlib.closing(opened) as database, database:
                database.execute("BEGIN IMMEDIATE")
                yield database
        except sqlite3.Error as error:
            raise Unavailable(f"cannot use state file {self._path}: {error}") from error

    def _migrate(self, database: sqlite3.Connection) -> None:
        (owner,) = database.execute("PRAGMA application_id").fetchone()
        (version,) = database.execute("PRAGMA user_version").fetchone()
        empty = not version and not database.execute("SELECT 1 FROM sqlite_master").fetchall()
        if owner != APPLICATION_ID and not empty:
            raise Unavailable(f"state file {self._path} is some other program's database")
        if version > len(MIGRATIONS):
            raise Unavailable(
                f"state file {self._path} has schema version {version}, "
                f"and this release reads up to {len(MIGRATIONS)}"
            )
        for number, statement in enumerate(MIGRATIONS[version:], start=version + 1):
            database.execute(statement)
            database.execute(f"PRAGMA application_id = {APPLICATION_ID}")
            database.execute(f"PRAGMA user_version = {number}")
