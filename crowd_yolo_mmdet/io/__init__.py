"""Images, atomic writes and result files. Nothing here imports torch."""
