"""Repacks a checkpoint from torch's format before 1.6 into the zip format, without unpickling it.

`torch.load(weights_only=True)` reads only the zip format, but most published ImageNet and MMDetection weights are in
the older one. That is a sequence of five pickles (a magic number, a version, system information, the object, and the
keys of its storages), and then each storage as an int64 element count and its bytes. The pickles are only tokenized
here, so `weights_only` still decides what the object may contain.
"""

import io
import pickle
import pickletools
from collections.abc import Iterator
from typing import Any, BinaryIO
from zipfile import ZipFile

import torch

_MAGIC = pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol=2)
_MEMO_WRITES = ("BINPUT", "LONG_BINPUT")
_MEMO_READS = ("BINGET", "LONG_BINGET")


def is_legacy_format(file: BinaryIO) -> bool:
    """Return whether `file` starts with the magic number. It is left at its start."""
    start = file.read(len(_MAGIC))
    file.seek(0)
    return start == _MAGIC


def _tokenize_pickle(file: BinaryIO) -> Iterator[tuple[str, Any, int]]:
    """Yield the name, literal value and file position of each opcode of the next pickle, with the memo resolved."""
    memo: dict[Any, Any] = {}
    value = None
    for opcode, argument, position in pickletools.genops(file):
        if opcode.name in _MEMO_WRITES:
            memo[argument] = value
        else:
            value = memo[argument] if opcode.name in _MEMO_READS else argument
            yield opcode.name, value, position or 0


def convert_to_zip(file: BinaryIO) -> io.BytesIO:
    """Return the content of a legacy checkpoint as a zip-format one.

    Raises:
        ValueError: If the file is truncated or uses storage views, which only torch 0.3 and earlier wrote.
    """
    for _ in range(3):
        list(_tokenize_pickle(file))
    start = file.tell()
    tokens = list(_tokenize_pickle(file))
    length = file.tell() - start
    file.seek(start)
    data = file.read(length)

    # A storage is the persistent id ("storage", type, key, device, element count, None). The zip format has no None.
    byte_counts: dict[str, int] = {}
    chunks = []
    copied = 0
    for index in (index for index, token in enumerate(tokens) if token[0] == "BINPERSID"):
        tag, storage_type, key, _, element_count, view, _ = tokens[index - 7 : index]
        if tag[1] != "storage" or view[0] != "NONE":
            raise ValueError("it holds a whole module or a storage view")
        dtype = torch.serialization.StorageType(storage_type[1].split()[1]).dtype
        byte_counts[key[1]] = element_count[1] * dtype.itemsize
        chunks.append(data[copied : view[2] - start])
        copied = view[2] - start + len(pickle.NONE)
    keys = [value for _, value, _ in _tokenize_pickle(file) if isinstance(value, str)]

    output = io.BytesIO()
    with ZipFile(output, "w") as archive:
        archive.writestr("archive/data.pkl", b"".join([*chunks, data[copied:]]))
        archive.writestr("archive/version", "3\n")
        archive.writestr("archive/byteorder", "little")
        for name in keys:
            file.seek(8, io.SEEK_CUR)  # the element count again
            storage = file.read(byte_counts[name])
            if len(storage) != byte_counts[name]:
                raise ValueError("it is truncated")
            archive.writestr(f"archive/data/{name}", storage)
    output.seek(0)
    return output
