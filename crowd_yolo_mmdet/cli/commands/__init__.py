"""One module or package for each verb of `crowd-yolo`."""
