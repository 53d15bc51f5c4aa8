"""Finding the label files, images and splits of a data set."""
