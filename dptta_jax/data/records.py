"""Random access to the serialised examples of a prepared TFDS split, without TensorFlow."""

import struct
import threading
from collections.abc import Sequence
from typing import Any

from dptta_jax.errors import UserError


class TFRecords:
    """A TFRecord is a length (8 bytes), its checksum (4), the data, and the data's checksum (4).

    The readers that need no TensorFlow go in order only; an index of offsets lets a stream shuffle and resume.
    """

    def __init__(self, paths: Sequence[Any]) -> None:
        self._spans = []
        for path in paths:
            with path.open("rb") as file:
                offset, end = 0, path.stat().length
                while offset + 16 <= end:
                    file.seek(offset)
                    (length,) = struct.unpack("<Q", file.read(8))
                    self._spans.append((path, offset + 12, length))
                    offset += length + 16
            if offset != end:
                raise UserError(f"{path} is cut short or damaged. Prepare or copy the data set again.")

    def __len__(self) -> int:
        return len(self._spans)

    def __getitem__(self, index: int) -> bytes:
        path, offset, length = self._spans[index]
        with path.open("rb") as file:
            file.seek(offset)
            return file.read(length)


class ArrayRecords:
    def __init__(self, paths: Sequence[Any]) -> None:
        from array_record.python.array_record_data_source import ArrayRecordDataSource

        self._source, self._lock = ArrayRecordDataSource([str(path) for path in paths]), threading.Lock()

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, index: int) -> bytes:
        with self._lock:
            return self._source[index]
