"""Reading, checking and writing labels. Nothing here imports torch.

The pipeline is: `dispatch` detects the format and runs a reader from `formats`, which fills a `RawDataset`; `discovery`
assigns its records to splits; `validation` turns each record into an `AnnotatedImage`; `reading` collects those in a
`LabelSet`; `splits` selects one split of it. `writing` goes the other way.
"""

from .diagnostics import Diagnostic, summarize_diagnostics
from .label_set import LabelSet
from .reading import LabelSource, read_labels
from .splits import Split, load_split
from .verification import ImageCheck, load_and_verify_splits, load_clean_images, verify_images
from .writing import OUTPUT_FORMATS, check_new_directory, write_dataset

__all__ = [
    "OUTPUT_FORMATS",
    "Diagnostic",
    "ImageCheck",
    "LabelSet",
    "LabelSource",
    "Split",
    "check_new_directory",
    "load_and_verify_splits",
    "load_clean_images",
    "load_split",
    "read_labels",
    "summarize_diagnostics",
    "verify_images",
    "write_dataset",
]
