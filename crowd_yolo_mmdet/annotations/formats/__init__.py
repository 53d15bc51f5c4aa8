"""One module for each label format.

Every module has a `NAME` and a reader. COCO, VOC and LabelMe parse documents (`matches_document`, `read_document`);
the others parse text (`matches_line`, and `read_file` or `read_files`).

COCO, VOC, YOLO and LabelMe also have a writer. `encode_document` sets the Crowd flags of a document and serializes it,
whether `load_document` read it from the user's file or `write_files` built it from AnnotatedImages.
"""
