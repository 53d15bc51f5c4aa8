"""Running a trained model on scans: `Detector` and its backends."""
