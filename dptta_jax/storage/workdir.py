"""A run's folder, on a local disk or in a bucket. A file that is written to it appears whole or not at all."""

import contextlib
import errno
import json
import os
import shutil
import stat
import tempfile
import urllib.parse
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import fsspec
from fsspec.implementations.local import LocalFileSystem

from dptta_jax.errors import UserError, first_line

LOCK = ".lock"
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


class Unreachable(OSError):
    """The storage did not answer. That says nothing of what it holds."""


class Busy(UserError):
    """Another process holds the lock."""


class Workdir:
    """It avoids fsspec's `exists` and `find`, which take any error for absence, and its `rm` and `mv`, which glob."""

    def __init__(self, location: str) -> None:
        self.location, is_url = location, "://" in location
        try:
            self._fs, root = fsspec.url_to_fs(location) if is_url else (LocalFileSystem(), location)
        except (ValueError, ImportError) as error:
            raise UserError(f"Cannot use {location}: {first_line(error)}. Give a local folder or gs://...") from error
        self.local: Path | None = None  # the folder, if it is on a local disk
        if isinstance(self._fs, LocalFileSystem):
            self.local = Path(urllib.parse.unquote(root) if is_url else root).expanduser().absolute()
        self._root: str = str(self.local or root)
        self._owner: str | None = None

    def _path(self, name: str) -> str:
        return f"{self._root.rstrip('/')}/{name.strip('/')}".rstrip("/")

    @contextlib.contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            self._fs.invalidate_cache()
            yield
        except (FileNotFoundError, NotADirectoryError, Unreachable):
            raise
        except Exception as error:  # a bucket's failures have no common base
            raise Unreachable(
                f"Cannot reach {self.location}: {first_line(error)}. Try again when it is back, and remove nothing."
            ) from error

    def _kind(self, name: str) -> str | None:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError), self._reaching():
            if self.local:  # through any link
                return "directory" if stat.S_ISDIR(os.stat(self._path(name)).st_mode) else "file"
            return self._fs.info(self._path(name))["type"]
        return None

    def exists(self, name: str) -> bool:
        return self._kind(name) is not None

    def is_folder(self, name: str) -> bool:
        return self._kind(name) == "directory"

    def names_in(self, folder: str) -> list[str]:
        if not self.is_folder(folder):
            return []
        with self._reaching():
            found = {path.rstrip("/") for path in self._fs.ls(self._path(folder), detail=False)}
        return sorted(path.rpartition("/")[2] for path in found - {self._path(folder)})

    def remove(self, name: str) -> None:
        self._check_owner()
        if self.local:
            _remove(Path(self._path(name)))
            return
        for inner in self.names_in(name):
            self.remove(f"{name}/{inner}")
        if kind := self._kind(name):  # in a bucket, a folder has gone with its last file
            with self._reaching():
                (self._fs.rmdir if kind == "directory" else self._fs.rm_file)(self._path(name))

    def move(self, name: str, to: str) -> None:
        """Of one file."""
        self._check_owner()
        if self.local:
            Path(self._path(to)).parent.mkdir(exist_ok=True)
            Path(self._path(name)).replace(self._path(to))
            _flush(Path(self._path(to)).parent)
            return
        with self._reaching():
            self._fs.cp_file(self._path(name), self._path(to))
            self._fs.rm_file(self._path(name))

    def read_bytes(self, name: str) -> bytes:
        with self._reaching():
            return self._fs.cat_file(self._path(name))

    def read_json(self, name: str, version: int) -> dict[str, Any]:
        """Of format `version`, or an earlier one."""
        try:
            content = json.loads(self.read_bytes(name))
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
        if self.local:
            Path(self._path(name)).mkdir(mode=0o700, exist_ok=True)
            Path(self._path(name)).chmod(0o700)

    @contextlib.contextmanager
    def writing(self, name: str, releasable: bool = False) -> Iterator[Path]:
        """A local path at which to make a file or a folder, which then becomes `name`.

        It is readable by its owner alone, from its first byte, unless it is `releasable`.
        """
        if not self.local:
            with tempfile.TemporaryDirectory() as temporary:
                yield (staged := Path(temporary) / "staged")
                self._check_owner()
                for file in _files(staged):
                    target = self._path(name + file.as_posix().removeprefix(staged.as_posix()))
                    with self._reaching():
                        self._fs.put_file(str(file), target)
            return
        final = Path(self._path(name))
        final.parent.mkdir(parents=True, exist_ok=True)
        _remove(staging := final.with_name(f".{final.name}.partial"))
        try:
            staging.mkdir(0o700)
            yield (staged := staging / final.name)
            for path in () if releasable else (staged, *staged.rglob("*")):
                path.chmod(0o700 if path.is_dir() else 0o600)
            for file in _files(staged):
                _flush(file)
            self._check_owner()
            if staged.is_dir():
                _remove(final)
            staged.replace(final)
            _flush(final.parent)
        finally:
            _remove(staging)

    @contextlib.contextmanager
    def reading(self, name: str) -> Iterator[Path]:
        """A local path with the content of a file or a folder. It does not exist if that does not."""
        if self.local:
            yield Path(self._path(name))
            return
        with tempfile.TemporaryDirectory() as temporary:
            self._download(name, copy := Path(temporary) / "copy")
            yield copy

    def _download(self, name: str, path: Path) -> None:
        if (kind := self._kind(name)) == "directory":
            path.mkdir()
            for inner in self.names_in(name):
                self._download(f"{name}/{inner}", path / inner)
        elif kind:
            with self._reaching():
                self._fs.get_file(self._path(name), str(path))

    @contextlib.contextmanager
    def locked(self, wait: bool = False) -> Iterator[None]:
        """Keeps a second writer out. Where there are no locks, as in a bucket, the newer wins and the older stops."""
        with contextlib.ExitStack() as stack:
            try:
                if not (self.local and self._take_lock(stack, wait)):
                    self._owner = uuid.uuid4().hex
                    self._fs.pipe_file(self._path(LOCK), self._owner.encode())
            except filelock.Timeout:
                raise Busy(f"Another process is using {self.location}. Wait for it, or use another workdir.") from None
            except Exception as error:  # a bucket's failures have no common base
                raise UserError(
                    f"Cannot write to {self.location}: {first_line(error)}. Check the path and your access."
                ) from error
            yield

    def _take_lock(self, stack: contextlib.ExitStack, wait: bool) -> bool:
        """False on a disk without `flock`. A marker file in its place would outlive a node that died."""
        Path(self._root).mkdir(parents=True, exist_ok=True)
        try:
            stack.enter_context(filelock.FileLock(self._path(LOCK), timeout=-1 if wait else 0, fallback_to_soft=False))
        except OSError as error:
            if error.errno in _NO_FLOCK:
                return False
            raise
        return True

    def _check_owner(self) -> None:
        if self._owner and self.read_bytes(LOCK).decode() != self._owner:
            raise UserError(f"Another process has taken over {self.location}, so this one stops.")


def _files(path: Path) -> list[Path]:
    return [path] if path.is_file() else [file for file in path.rglob("*") if file.is_file()]


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
