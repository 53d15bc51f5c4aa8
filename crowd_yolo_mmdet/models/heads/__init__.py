"""The detection head and its two losses. Shape letters are defined in `task_modules`."""
