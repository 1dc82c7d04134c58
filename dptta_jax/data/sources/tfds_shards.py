"""Random access to the serialised examples of a prepared TFDS split, without TensorFlow."""

import contextlib
import struct
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from dptta_jax.data.sources.disk import lost, read_span, reading
from dptta_jax.errors import UserError


class TFRecords:
    """A TFRecord is a length (8 bytes), its checksum (4), the data, and the data's checksum (4).

    The readers that need no TensorFlow go in order only; an index of offsets lets a stream shuffle and resume.
    """

    def __init__(self, paths: Sequence[Any]) -> None:
        self._spans = []
        for path in paths:
            with reading(path), path.open("rb") as file:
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
        return read_span(*self._spans[index])


class ArrayRecords:
    def __init__(self, paths: Sequence[Any]) -> None:
        self._folder, self._lock = paths[0].parent, threading.Lock()
        try:
            from array_record.python.array_record_data_source import ArrayRecordDataSource
        except ImportError as error:
            raise UserError(
                f"{self._folder} is in ArrayRecord files, whose library is for Linux only and is not installed. "
                "Prepare the data set with --file_format=tfrecord."
            ) from error
        with self._reading():
            self._source = ArrayRecordDataSource([str(path) for path in paths])

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, index: int) -> bytes:
        with self._lock, self._reading():
            record = self._source[index]
        if not record:  # which is all that the library shows of a failed read
            raise lost(self._folder, f"record {index} is missing or damaged")
        return record

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, RuntimeError, IndexError) as error:  # a shard that is gone may read as an empty one
            raise lost(self._folder, error) from error
