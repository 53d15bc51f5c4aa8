"""Drawing detections and ground truth."""
