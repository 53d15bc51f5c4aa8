-- A database of schema version 1, as users hold it. Never edit this file; add one for each new version.
PRAGMA application_id = 1131567471;
PRAGMA user_version = 1;

CREATE TABLE models (
    id INTEGER PRIMARY KEY,
    name TEXT NOT NULL,
    sha256 TEXT NOT NULL,
    thresholds TEXT NOT NULL,
    bit_depth INTEGER NOT NULL,
    UNIQUE (name, sha256, thresholds, bit_depth)
) STRICT;

CREATE TABLE scans (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    time TEXT NOT NULL,
    source TEXT NOT NULL,
    file_name TEXT NOT NULL,
    model_id INTEGER NOT NULL REFERENCES models,
    verdict TEXT NOT NULL,
    detections TEXT NOT NULL,
    error TEXT,
    review TEXT,
    review_time TEXT,
    image_size INTEGER
) STRICT;
CREATE INDEX scans_by_review ON scans (review, id, verdict) WHERE review IS NOT NULL;
CREATE INDEX scans_with_images ON scans (review, id, image_size) WHERE image_size IS NOT NULL;

CREATE TABLE watched_files (
    path BLOB PRIMARY KEY,
    signature TEXT NOT NULL,
    content_size INTEGER NOT NULL,
    content_sha256 BLOB NOT NULL,
    scan_id INTEGER
) STRICT, WITHOUT ROWID;

INSERT INTO models VALUES (1, 'old.onnx', 'abcd', '{"knife": 0.25}', 16);
INSERT INTO scans VALUES (
    1, '2027-01-01T00:00:00.000Z', 'watch', 'a.png', 1, 'alarm',
    '[{"category": "knife", "score": 0.75, "bbox": [1.0, 2.0, 3.0, 4.0]}]',
    NULL, 'confirmed', '2027-01-01T00:00:00.000Z', 100
);
INSERT INTO watched_files VALUES (CAST('/inbox/a.png' AS BLOB), '1 2 3 4', 1, X'AB', 1);
