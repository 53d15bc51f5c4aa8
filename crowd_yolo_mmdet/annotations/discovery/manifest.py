"""The files that a data.yaml or split lists name, by split."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path


@dataclass
class Manifest:
    # The splits of each named image or label file.
    splits: defaultdict[Path, set[str]] = field(default_factory=lambda: defaultdict(set))
    # The splits of each named directory of images.
    directories: defaultdict[Path, set[str]] = field(default_factory=lambda: defaultdict(set))
    # The image of each label file that a list names together with it.
    image_by_label_file: dict[Path, Path] = field(default_factory=dict)
    # Directories whose training images are listed, so that no unlisted file in them belongs to the data set.
    closed_directories: set[Path] = field(default_factory=set)
    # For each file, the first list entry that named it, and whether that entry was the file's real path.
    first_entries: dict[Path, tuple[str, bool]] = field(default_factory=dict)

    def excludes(self, file: Path) -> bool:
        """Whether `file`, which the manifest does not name, is therefore outside the data set."""
        return any(file.is_relative_to(directory) for directory in self.closed_directories)
