"""The locked SQLite file, with a checksum for each row, that run stores and checkpoints use."""

import os
import sqlite3
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from hashlib import sha256
from os import PathLike
from pathlib import Path
from threading import Lock
from typing import Any

from bmc_pymc.core.lease import Lease, supports_posix_locks

type Row = tuple[Any, ...]
type Tables = dict[str, list[Row]]

# Version 1 of the run store and of the checkpoint has no checksum column.
_UNCHECKSUMMED_VERSION = 1
# SQLite's default page size. The header and the schema are on the first page.
_PAGE_BYTES = 4096
_SQLITE_MAGIC = b"SQLite format 3\0"
_APPLICATION_ID_BYTES = slice(68, 72)
# The first bytes of a write-ahead log and of a rollback journal. An unused journal has zeros there.
_JOURNAL_MAGIC_BY_SUFFIX = {"-wal": b"\x37\x7f\x06", "-journal": b"\xd9\xd5\x05"}
# The time after which a commit also syncs the file to disk. A sync takes milliseconds, so this
# interval bounds both its overhead and the work lost at a power failure.
_SYNC_INTERVAL_SECONDS = 0.5
# How long to wait for another process's lock on the file. That lock is held for a whole run, so a
# longer wait would rarely help.
_LOCK_TIMEOUT_SECONDS = 1
# The last rowid of a corrupt table is unknown, so recovery stops after this many consecutive failed
# lookups, which take about 0.1 s.
_MAX_ROWID_GAP = 10_000
# The exceptions of reading a corrupt file. Corrupt schema text raises `UnicodeDecodeError`, and a
# corrupt record length raises `MemoryError`.
_READ_ERRORS = (sqlite3.DatabaseError, UnicodeDecodeError, MemoryError)

# Closing any descriptor of a file releases the process's POSIX locks on it, so a second
# `Database` in this process must be refused before it reads the header. A file's identity is its
# (device, inode).
_open_file_identities: set[tuple[int, int]] = set()
_open_files_lock = Lock()


@dataclass(frozen=True)
class FileFormat:
    """The schema and the identifying header fields of one kind of SQLite file.

    Attributes
    ----------
    description
        The noun for such a file in error messages.
    owner_description
        The noun in error messages for the job that has the file open, such as "campaign".
    application_id, version
        The values of SQLite's header fields `application_id` and `user_version`.
    tables
        Each table's column definitions, without the checksum. The first table has one row,
        which identifies the job that the file belongs to, and cannot be recomputed.
    legacy_signature
        Schema text that identifies a file of version 1, if that has no `application_id`.
    """

    description: str
    owner_description: str
    application_id: bytes
    version: int
    tables: Mapping[str, str]
    legacy_signature: bytes | None = None

    def build_create_statement(self, table: str) -> str:
        """Return the `CREATE TABLE` statement of `table`, with its checksum column."""
        return f"CREATE TABLE {table} ({self.tables[table]}, checksum BLOB)"

    def matches_header(self, first_page: bytes) -> bool:
        """Return whether the file that starts with `first_page` has this format."""
        if not first_page.startswith(_SQLITE_MAGIC):
            return False
        if first_page[_APPLICATION_ID_BYTES] == self.application_id:
            return True
        return self.legacy_signature is not None and self.legacy_signature in first_page


class Database:
    """Open `path` for exclusive use, or create it with the row that `build_header_row` returns.

    That header row is the only row of the first table of `file_format`.
    An existing file is not modified before the first `commit`, which also migrates or repairs it.

    Attributes
    ----------
    tables
        The intact rows at the time of opening, without their checksums.
    is_damaged
        Whether damage was found. A damaged file that has no checksums is refused.
    has_checksums
        Whether the rows of `tables` were verified against checksums. It is False for a file of
        version 1, whose rows the caller has to validate.
    """

    def __init__(
        self,
        path: str | PathLike[str],
        file_format: FileFormat,
        build_header_row: Callable[[], Row],
    ) -> None:
        self.path = Path(path)
        self.is_damaged = False
        self._format = file_format
        self._resolved_path = self.path.resolve()
        self._lease: Lease | None = None
        self._pending_statements: list[tuple[str, Row]] = []
        self._is_prepared_for_writing = False
        self._last_sync_time = time.monotonic()
        if not self.path.parent.is_dir():
            raise FileNotFoundError(f"the directory of {self.path} does not exist")
        if not self.path.exists():
            self._create_file(build_header_row())
        with ExitStack() as stack:
            self._register_file(stack)
            self._require_matching_header()
            self._open_connection(stack)
            try:
                self._acquire_lock()
                self.has_checksums = self._read_version() != _UNCHECKSUMMED_VERSION
                self.tables = self._read_tables()
            except _READ_ERRORS as error:
                raise self._translate_error(error) from error
            self._resources = stack.pop_all()

    def build_error(self, problem: str) -> ValueError:
        """Return the error for an unusable path. `problem` is a clause that follows the path."""
        return ValueError(f"{self.path} {problem}; give another path")

    def build_damage_error(self, detail: object) -> ValueError:
        """Return the error for corruption that cannot be repaired."""
        return ValueError(
            f"{self.path} is damaged and cannot be repaired ({detail}); "
            "restore a copy, or give another path"
        )

    def _build_busy_error(self) -> ValueError:
        return self.build_error(f"is in use by another {self._format.owner_description}")

    def _translate_error(self, error: Exception) -> ValueError:
        """Return the `ValueError` that reports an SQLite error to the user."""
        error_name = getattr(error, "sqlite_errorname", "")
        if error_name.startswith("SQLITE_BUSY"):
            return self._build_busy_error()
        if error_name.startswith(("SQLITE_IOERR", "SQLITE_CANTOPEN", "SQLITE_READONLY")):
            return self.build_error(f"cannot be used as a {self._format.description} ({error})")
        return self.build_damage_error(error)

    def _list_journal_paths(self) -> list[Path]:
        """Return the paths of the file's existing write-ahead log and rollback journal.

        Raise `ValueError` if an unrelated file has one of their names, as SQLite would delete it.
        """
        journal_paths = []
        for suffix, magic in _JOURNAL_MAGIC_BY_SUFFIX.items():
            journal_path = Path(f"{self._resolved_path}{suffix}")
            with suppress(FileNotFoundError), journal_path.open("rb") as file:
                header = file.read(len(magic))
                if header != magic and any(header):
                    raise self.build_error(
                        f"needs the name {journal_path.name}, which another file has"
                    )
                journal_paths.append(journal_path)
        return journal_paths

    def _create_file(self, header_row: Row) -> None:
        """Write the file in one call, so that a killed process leaves no partial file."""
        with closing(sqlite3.connect(":memory:", isolation_level=None)) as connection:
            self._write_tables(connection, {next(iter(self._format.tables)): [header_row]})
            content = connection.serialize()
        stale_journal_paths = self._list_journal_paths()
        with suppress(FileExistsError), self._resolved_path.open("xb") as file:
            try:
                # SQLite would apply the log of a deleted file to the new one.
                for journal_path in stale_journal_paths:
                    journal_path.unlink(missing_ok=True)
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            except BaseException:
                self._resolved_path.unlink()
                raise

    def _register_file(self, stack: ExitStack) -> None:
        """Record that this process has the file open, and raise if it already has."""
        status = self.path.stat()
        identity = (status.st_dev, status.st_ino)
        with _open_files_lock:
            if identity in _open_file_identities:
                raise self._build_busy_error()
            _open_file_identities.add(identity)
        stack.callback(_open_file_identities.discard, identity)

    def _require_matching_header(self) -> None:
        """Raise unless the file has this format, and its journal names are free or SQLite's.

        The header is read directly, because SQLite can modify a file merely by opening it.
        """
        first_page = b""
        if self.path.is_file():
            with self.path.open("rb") as file:
                first_page = file.read(_PAGE_BYTES)
        if not self._format.matches_header(first_page):
            raise self.build_error(
                f"exists, and is not a {self._format.description} or has a damaged header"
            )
        self._list_journal_paths()

    def _open_connection(self, stack: ExitStack) -> None:
        """Open the connection, under a `Lease` if the file system has no POSIX locks."""
        uri = self._resolved_path.as_uri()
        if not supports_posix_locks(self.path):
            try:
                self._lease = Lease(self._resolved_path)
            except BlockingIOError as error:
                raise self._build_busy_error() from error
            stack.callback(self._lease.release)
            uri += "?vfs=unix-none"
        self._connection = sqlite3.connect(
            uri, timeout=_LOCK_TIMEOUT_SECONDS, isolation_level=None, uri=True
        )
        stack.callback(self._connection.close)
        self._connection.text_factory = lambda raw: raw.decode(errors="replace")

    def _acquire_lock(self) -> None:
        execute = self._connection.execute
        # The lock is then kept until closing, and the write-ahead log needs no shared memory.
        execute("PRAGMA locking_mode = EXCLUSIVE")
        execute("PRAGMA cell_size_check = ON")
        try:
            execute("BEGIN EXCLUSIVE")
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_CORRUPT:
                raise
            self.is_damaged = True
            # This makes SQLite read a file that is shorter than its header states.
            execute("PRAGMA writable_schema = ON")
            execute("BEGIN EXCLUSIVE")
        execute("ROLLBACK")

    def _read_version(self) -> int:
        # A checkpoint of version 1 has no `user_version`.
        version = self._query_value("PRAGMA user_version") or _UNCHECKSUMMED_VERSION
        if version not in (_UNCHECKSUMMED_VERSION, self._format.version):
            raise self.build_error(
                f"has format {version}, and this release reads up to {self._format.version}"
            )
        return int(version)

    def _query_value(self, query: str, *parameters: Any) -> Any:
        """Return the first column of the first row of `query`, or None if it has no rows."""
        rows = self._connection.execute(query, parameters).fetchall()
        return rows[0][0] if rows else None

    def _read_tables(self) -> Tables:
        self.is_damaged |= not self._has_valid_structure()
        if self.has_checksums:
            tables = {name: self._read_verified_rows(name) for name in self._format.tables}
        elif self.is_damaged:
            raise self.build_damage_error("format 1 has no checksums to identify intact records")
        else:
            tables = {name: self._read_unverified_rows(name) for name in self._format.tables}
        header_table = next(iter(tables))
        if len(tables[header_table]) != 1:
            raise self.build_damage_error(f"the table {header_table!r} is unreadable")
        return tables

    def _has_valid_structure(self) -> bool:
        """Return whether the file size, SQLite's integrity check and the schema show no damage."""
        # SQLite silently pads a truncated last page with zeros.
        if self.path.stat().st_size % self._query_value("PRAGMA page_size"):
            return False
        try:
            if self._query_value("PRAGMA integrity_check(1)") != "ok":
                return False
        except _READ_ERRORS:
            return False
        return not self.has_checksums or all(
            self._read_create_statement(name) == self._format.build_create_statement(name)
            for name in self._format.tables
        )

    def _read_create_statement(self, table: str) -> str | None:
        return self._query_value("SELECT sql FROM sqlite_master WHERE name = ?", table)

    def _read_unverified_rows(self, table: str) -> list[Row]:
        if self._read_create_statement(table) is None:
            return []
        return self._connection.execute(f"SELECT * FROM {table}").fetchall()

    def _read_verified_rows(self, table: str) -> list[Row]:
        """Return the distinct rows whose checksum matches, and set `is_damaged` if any does not."""
        rows: list[Row] = []
        try:
            rows.extend(self._connection.execute(f"SELECT * FROM {table}"))
        except _READ_ERRORS:
            self.is_damaged = True
            rows.extend(self._salvage_rows(table))
        intact_rows = [row[:-1] for row in rows if row[-1] == _compute_checksum(row[:-1])]
        self.is_damaged |= len(intact_rows) < len(rows)
        return list(dict.fromkeys(intact_rows))

    def _salvage_rows(self, table: str) -> list[Row]:
        """Look rows up individually, because a scan stops at the first corrupt page."""
        query = f"SELECT * FROM {table} WHERE rowid = ?"
        rows = []
        rowid = last_found_rowid = 0
        while rowid - last_found_rowid < _MAX_ROWID_GAP:
            with suppress(*_READ_ERRORS):
                if row := self._connection.execute(query, [rowid]).fetchone():
                    rows.append(row)
                    last_found_rowid = rowid
            rowid += 1
        return rows

    def insert_row(self, table: str, row: Row) -> None:
        """Insert or replace a row at the next `commit`."""
        self._pending_statements.append(_build_insert(table, row))

    def delete_rows(self, table: str, condition: str = "TRUE", *parameters: Any) -> None:
        """Delete the rows that satisfy an SQL condition at the next `commit`."""
        self._pending_statements.append((f"DELETE FROM {table} WHERE {condition}", parameters))

    def discard_pending(self) -> None:
        """Drop the changes since the last `commit`."""
        self._pending_statements.clear()

    def commit(self, force_sync: bool = False) -> None:
        """Write the pending changes, which then persist if the process is killed.

        They survive a power failure once synced: at regular intervals, or now with `force_sync`.
        """
        if not self._pending_statements:
            return
        if self._has_lost_lease():
            raise self._build_busy_error()
        if not self._is_prepared_for_writing:
            self._prepare_for_writing()
        with self._connection:
            self._connection.execute("BEGIN")
            for statement, parameters in self._pending_statements:
                self._connection.execute(statement, parameters)
        self._pending_statements.clear()
        if force_sync or time.monotonic() - self._last_sync_time > _SYNC_INTERVAL_SECONDS:
            self._connection.execute("PRAGMA wal_checkpoint")
            self._last_sync_time = time.monotonic()

    def repair_damage(self) -> None:
        """Replace the content with `tables` in one transaction, if it is damaged."""
        if not self.is_damaged:
            return
        try:
            # Statements cannot modify a corrupt b-tree, but a backup overwrites whole pages.
            with closing(sqlite3.connect("", isolation_level=None)) as temporary_database:
                self._write_tables(temporary_database, self.tables)
                temporary_database.backup(self._connection)
        except _READ_ERRORS as error:
            raise self._translate_error(error) from error
        self.is_damaged = False

    def _prepare_for_writing(self) -> None:
        """Repair the file, migrate it from version 1, and enable the write-ahead log."""
        self.repair_damage()
        try:
            if not self.has_checksums:
                self._write_tables(self._connection, self.tables)
            # A commit then only appends to a log, which is fast enough to do for every run.
            self._connection.execute("PRAGMA journal_mode = WAL")
            self._connection.execute("PRAGMA synchronous = NORMAL")
        except _READ_ERRORS as error:
            raise self._translate_error(error) from error
        self._is_prepared_for_writing = True

    def _write_tables(self, connection: sqlite3.Connection, tables: Tables) -> None:
        """Replace the format's tables in `connection` with `tables`, in one transaction."""
        application_id = int.from_bytes(self._format.application_id)
        with connection:
            connection.execute("BEGIN")
            connection.execute(f"PRAGMA application_id = {application_id}")
            connection.execute(f"PRAGMA user_version = {self._format.version}")
            for name in self._format.tables:
                connection.execute(f"DROP TABLE IF EXISTS {name}")
                connection.execute(self._format.build_create_statement(name))
                for row in tables.get(name, ()):
                    connection.execute(*_build_insert(name, row))

    def _has_lost_lease(self) -> bool:
        return self._lease is not None and not self._lease.is_held()

    def close(self) -> None:
        """Commit the pending changes, unless the lease was lost, and release the file."""
        with self._resources:
            if self._has_lost_lease():
                # The write-ahead log now belongs to the process that holds the lease.
                self._connection.setconfig(sqlite3.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, True)
                return
            self.commit()
            if self._is_prepared_for_writing:
                # Other programs cannot open a file in WAL mode without POSIX locks.
                self._connection.execute("PRAGMA journal_mode = DELETE")


def _build_insert(table: str, row: Row) -> tuple[str, Row]:
    """Return the statement and the parameters that write `row` with its checksum."""
    placeholders = ", ".join("?" * (len(row) + 1))
    statement = f"INSERT OR REPLACE INTO {table} VALUES ({placeholders})"
    return statement, (*row, _compute_checksum(row))


def _compute_checksum(row: Sequence[Any]) -> bytes:
    """Return the SHA-256 digest of each value's type, length and content."""
    digest = sha256()
    for value in row:
        encoded = value if isinstance(value, bytes) else str(value).encode()
        digest.update(f"{type(value).__name__} {len(encoded)} ".encode())
        digest.update(encoded)
    return digest.digest()
