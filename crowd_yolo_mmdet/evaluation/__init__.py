"""Matching detections to ground truth, metrics, threshold calibration, and their tables and HTML report."""
