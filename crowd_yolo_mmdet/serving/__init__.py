"""The HTTP service, the directory watcher and the operator's page. Most modules need the `serve` extra."""
