"""The SQLite schema of the records, as a sequence of migrations."""

import sqlite3
from pathlib import Path

from ..errors import InputError

APPLICATION_ID = int.from_bytes(b"CrYo")

# Script N upgrades version N to N + 1. Users hold databases of every released version: append, and never edit.
MIGRATIONS = (
    """
    CREATE TABLE models (
        id INTEGER PRIMARY KEY,
        name TEXT NOT NULL,
        sha256 TEXT NOT NULL,
        thresholds TEXT NOT NULL,  -- JSON object with every class name, in the model's order
        bit_depth INTEGER NOT NULL,
        UNIQUE (name, sha256, thresholds, bit_depth)
    ) STRICT;

    CREATE TABLE scans (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        time TEXT NOT NULL,  -- ISO 8601 in UTC
        source TEXT NOT NULL,  -- http or watch
        file_name TEXT NOT NULL,
        model_id INTEGER NOT NULL REFERENCES models,
        verdict TEXT NOT NULL,  -- alarm, clear or unread
        detections TEXT NOT NULL,  -- JSON array
        error TEXT,
        review TEXT,  -- pending, confirmed, dismissed or acknowledged; NULL for a clear scan
        review_time TEXT,
        image_size INTEGER  -- bytes in the stored copy of the file; NULL if there is none
    ) STRICT;
    CREATE INDEX scans_by_review ON scans (review, id, verdict) WHERE review IS NOT NULL;
    CREATE INDEX scans_with_images ON scans (review, id, image_size) WHERE image_size IS NOT NULL;

    CREATE TABLE watched_files (
        path BLOB PRIMARY KEY,  -- absolute, in the file system's encoding
        signature TEXT NOT NULL,  -- changes whenever the file does
        content_size INTEGER NOT NULL,  -- bytes, without trailing zeros
        content_sha256 BLOB NOT NULL,  -- of those bytes
        scan_id INTEGER  -- NULL if the file is not a scan
    ) STRICT, WITHOUT ROWID;
    """,
)


def migrate_database(connection: sqlite3.Connection, path: Path) -> None:
    """Create or upgrade the schema, one transaction for each version. A foreign or newer database is not modified."""
    (application_id,) = connection.execute("PRAGMA application_id").fetchone()
    (version,) = connection.execute("PRAGMA user_version").fetchone()
    (object_count,) = connection.execute("SELECT count(*) FROM sqlite_schema").fetchone()
    if application_id != APPLICATION_ID and object_count:
        raise InputError(f"{path} is another program's database; choose another `records_directory`")
    if version > len(MIGRATIONS):
        raise InputError(
            f"{path} has schema version {version}, and this release reads up to {len(MIGRATIONS)}. "
            "Upgrade crowd_yolo_mmdet"
        )
    for new_version, script in enumerate(MIGRATIONS[version:], version + 1):
        pragmas = f"PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {new_version};"
        with connection:
            connection.executescript(f"BEGIN IMMEDIATE; {script}; {pragmas}")
