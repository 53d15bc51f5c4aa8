"""The stored model formats: metadata, reading, writing and migrations."""
