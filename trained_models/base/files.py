"""Writing so that a reader sees the whole result or none of it."""

import errno
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from .errors import InputError

_LOCK = ".iclprobe.lock"
_STAGE = ".iclprobe.partial"
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.EINVAL, 524)
"""How filesystems say that they have none. The last is Linux's own ENOTSUPP, from NFS or Lustre."""


def expanded(path: Path | str) -> Path:
    """`~` expanded, which the shell does not do inside quotes or make's variables."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 - Path's raises on an unknown user.


def is_folder(name: Path | str) -> bool:
    return bool(str(name)) and os.path.isdir(expanded(name))  # noqa: PTH112 - Path's raises if long.


def folder_name(folder: Path) -> str:
    """Its last part, as text that can be written whatever bytes it holds."""
    return os.fsencode(Path(os.path.normpath(folder.absolute())).name).decode(errors="replace")


def write_atomically(path: Path, content: bytes) -> None:
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:  # A full disk names no file, and a scratch name would say little.
        meant = Path(*(part for part in path.parts if part != _STAGE))
        raise OSError(error.errno, error.strerror, str(meant)) from None
    finally:
        with suppress(OSError):
            partial.unlink()


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Hold `folder` against other runs. Folders made here are removed again if left empty.

    Where the filesystem has no locks, nothing is held: a mere marker would outlive a killed run.
    """
    made: list[Path] = []
    lock, is_ours = FileLock(folder / _LOCK, timeout=0, fallback_to_soft=False), False
    try:
        try:
            made = [path for path in (folder, *folder.parents) if not path.exists()]
            folder.mkdir(parents=True, exist_ok=True)
            _acquire(lock)
            is_ours = True
        except Timeout:
            raise InputError(f"another run is writing to {folder}; choose another --out") from None
        except OSError as error:
            reason = "it is a file" if isinstance(error, FileExistsError) else error.strerror
            raise InputError(f"cannot write to {folder}: {reason}; choose another --out") from None
        yield
    finally:
        if is_ours:
            with suppress(OSError):
                (folder / _LOCK).unlink()
            lock.release()
        for path in made:
            with suppress(OSError):
                path.rmdir()


def _acquire(lock: BaseFileLock) -> None:
    try:
        lock.acquire()
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise


def refuse_to_overwrite(folder: Path, names: Sequence[str]) -> None:
    for name in names:
        if (folder / name).exists():
            raise InputError(
                f"{folder / name} already exists; choose another --out, or pass --overwrite"
            )


def refuse_foreign(paths: Iterable[Path], writer: str = "iclprobe", option: str = "--out") -> None:
    """`paths` would be replaced, and no record says that they are ours. --overwrite is no help."""
    for path in filter(os.path.lexists, paths):
        raise InputError(f"{path} was not written by {writer}; move it, or choose another {option}")


@contextmanager
def staged(folder: Path, names: Sequence[str], overwrite: bool = False) -> Iterator[Path]:
    """Yield a scratch folder. On success its entries `names` move into `folder`."""
    with scratch(folder, () if overwrite else names) as stage:
        yield stage
        move_in(stage, folder, names)


@contextmanager
def scratch(folder: Path, unless_it_has: Sequence[str]) -> Iterator[Path]:
    """Enter before the long work, so that a bad folder is refused at once."""
    with claimed(folder):
        refuse_to_overwrite(folder, unless_it_has)
        stage = folder / _STAGE
        shutil.rmtree(stage, ignore_errors=True)
        stage.mkdir()
        try:
            yield stage
        finally:
            shutil.rmtree(stage, ignore_errors=True)


def move_in(stage: Path, folder: Path, names: Sequence[str]) -> None:
    """In that order, and all or none. A name that the stage lacks is removed from `folder`."""
    out = [(folder / name, stage / f".replaced-{at}") for at, name in enumerate(reversed(names))]
    with ExitStack() as undo:
        for source, target in (*out, *((stage / name, folder / name) for name in names)):
            undo.callback(_rename_if_free, target, source)
            _rename_if_free(source, target)
        undo.pop_all()


def _rename_if_free(source: Path, target: Path) -> None:
    if os.path.lexists(source) and not os.path.lexists(target):
        source.rename(target)


def unused_folder(wanted: Path) -> Path:
    """`wanted`, or `wanted-2`, `wanted-3`, ... if it is taken."""
    folder, number = wanted, 1
    while folder.exists():
        number += 1
        folder = wanted.with_name(f"{wanted.name}-{number}")
    return folder
