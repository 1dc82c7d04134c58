"""A run's folder, on a local disk or in a bucket. Whatever is written to it appears whole or not at all."""

import contextlib
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import fsspec

from dptta_jax.errors import UserError, first_line

_LOCK = ".lock"


class Workdir:
    def __init__(self, location: str) -> None:
        self.location, self.is_local = location, "://" not in location
        try:
            self._fs, remote_root = (fsspec.filesystem("file"), "") if self.is_local else fsspec.url_to_fs(location)
        except (ValueError, ImportError) as error:
            raise UserError(f"Cannot use {location}: {first_line(error)}. Give a local folder or gs://...") from error
        self._root: str = remote_root or str(Path(location).expanduser().absolute())
        self._owner: str | None = None

    def _path(self, name: str) -> str:
        return f"{self._root.rstrip('/')}/{name.strip('/')}".rstrip("/")

    def exists(self, name: str) -> bool:
        self._fs.invalidate_cache()
        return self._fs.exists(self._path(name))

    def names_in(self, folder: str) -> list[str]:
        found = self._fs.ls(self._path(folder), detail=False) if self.exists(folder) else []
        return sorted(path.rstrip("/").rpartition("/")[2] for path in found)

    def remove(self, name: str) -> None:
        if self.is_local:  # not through fsspec, which takes brackets in a path for a pattern
            _remove(Path(self._path(name)))
        elif self.exists(name):
            self._fs.rm(self._path(name), recursive=True)

    def read_json(self, name: str, version: int) -> dict[str, Any]:
        """Of format `version`, or an earlier one."""
        try:
            content = json.loads(self._fs.cat_file(self._path(name)))
            found = content["format_version"]
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(
                f"{self._path(name)} is damaged or is not ours. Restore it, or use a new workdir."
            ) from error
        if found not in range(1, version + 1):
            raise UserError(f"{self._path(name)} has format version {found}, not {version}. Upgrade dptta_jax.")
        return content

    def write_json(self, name: str, content: dict[str, Any]) -> None:
        with self.writing(name) as path:
            path.write_text(json.dumps(content, indent=1, allow_nan=False) + "\n", encoding="utf-8")

    def make_private_folder(self, name: str) -> None:
        """In a bucket, access is the bucket's own to control."""
        if self.is_local:
            Path(self._path(name)).mkdir(mode=0o700, exist_ok=True)
            Path(self._path(name)).chmod(0o700)

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """A local path at which to make a file or a folder, which then becomes `name`."""
        if not self.is_local:
            with tempfile.TemporaryDirectory() as staging:
                yield (staged := Path(staging) / "staged")
                self._check_owner()
                for file in _files(staged):
                    self._fs.put_file(str(file), self._path(name + file.as_posix().removeprefix(staged.as_posix())))
            return
        final = Path(self._path(name))
        final.parent.mkdir(parents=True, exist_ok=True)
        _remove(staged := final.with_name(f".{final.name}.partial"))
        try:
            yield staged
            for file in _files(staged):
                _flush(file)
            if final.is_dir():
                _remove(final)
            staged.replace(final)
            _flush(final.parent)
        finally:
            _remove(staged)

    @contextlib.contextmanager
    def reading(self, folder: str) -> Iterator[Path]:
        """A local folder with the content of `folder`."""
        if self.is_local:
            yield Path(self._path(folder))
            return
        with tempfile.TemporaryDirectory() as staging:
            for remote in self._fs.find(self._path(folder)):
                local = Path(staging + remote.removeprefix(self._path(folder)))
                local.parent.mkdir(parents=True, exist_ok=True)
                self._fs.get_file(remote, str(local))
            yield Path(staging)

    @contextlib.contextmanager
    def locked(self, wait: bool = False) -> Iterator[None]:
        """Keeps a second writer out. A bucket has no locks: there the newer one wins, and the older stops."""
        lock = filelock.FileLock(self._path(_LOCK)) if self.is_local else None
        try:
            if lock:
                Path(self._root).mkdir(parents=True, exist_ok=True)
                lock.acquire(timeout=-1 if wait else 0)
            else:
                self._owner = uuid.uuid4().hex
                self._fs.pipe_file(self._path(_LOCK), self._owner.encode())
        except filelock.Timeout:
            raise UserError(f"Another process is using {self.location}. Wait for it, or use another workdir.") from None
        except Exception as error:  # a bucket's failures have no common base
            raise UserError(f"Cannot write to {self.location}: {first_line(error)}. Use another workdir.") from error
        try:
            yield
        finally:
            if lock:
                lock.release()

    def _check_owner(self) -> None:
        if self._owner and self._fs.cat_file(self._path(_LOCK)).decode() != self._owner:
            raise UserError(f"Another process has taken over {self.location}, so this one stops.")


def _files(path: Path) -> list[Path]:
    return [path] if path.is_file() else [file for file in path.rglob("*") if file.is_file()]


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
