"""The Python API for training, evaluation, export and calibration."""
