"""Zip and tar files, listed as if they were folders."""

import contextlib
import io
import lzma
import posixpath
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from fastlife.data.label_files import OWN_LABEL_FILES
from fastlife.errors import InputError, writing
from fastlife_export import pictures
from fastlife_export.folders import Listing, is_hidden, is_image, without_runs
from fastlife_export.pictures import UnreadableError

TAR_ENDINGS = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz")
MAX_MEMBERS = 2_000_000
MAX_RATIO = 200  # of unpacked to packed bytes
FREE_BYTES = 2**30  # an archive may unpack to this much at any ratio
MAX_HEADER_BYTES = 2**20
ZIP_ENCRYPTED = 0x1
ZIP_UTF8 = 0x800
DAMAGE = (zipfile.BadZipFile, tarfile.TarError, EOFError, zlib.error, lzma.LZMAError)


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith((".zip", *TAR_ENDINGS))


@contextlib.contextmanager
def open_archive(path: Path) -> Iterator[Listing]:
    with contextlib.ExitStack() as stack:
        try:
            listing = _zip(path, stack) if path.suffix.lower() == ".zip" else _tar(path, stack)
        except (*DAMAGE, OSError, UnicodeDecodeError) as error:
            if isinstance(error, OSError) and error.errno:  # the system's, not a decompressor's
                raise
            raise InputError(f"{path} is damaged or cut short; fetch or make it again") from error
        yield without_runs(listing)


class _Limits:
    """Refuses an archive by what its headers promise, before that is unpacked."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.members = 0
        self.room = max(FREE_BYTES, MAX_RATIO * path.stat().st_size)

    def add(self, name: str, size: int) -> None:
        self.members += 1
        self.room -= size
        if self.members > MAX_MEMBERS:
            raise InputError(f"{self.path} holds over {MAX_MEMBERS:,} files, which is the limit; unpack it first")
        if self.room < 0:
            raise InputError(f"{self.path} unpacks to over {MAX_RATIO} times its size, the limit; unpack it first")
        if _is_needed(name) and size > pictures.MAX_FILE_BYTES:
            raise InputError(f"{self.path / name} is over the limit of {pictures.MAX_FILE_BYTES >> 30} GiB; remove it")


def _is_needed(name: str) -> bool:
    return is_image(name) or posixpath.basename(name).lower() in (*OWN_LABEL_FILES, "run.json")


def _tidy(name: str) -> str:
    """With forward slashes, and without a leading `/`, `./` or `../`."""
    return posixpath.normpath("/" + name.replace("\\", "/")).lstrip("/")


def _listing(path: Path, names: Iterable[str], fetch: Callable[[str], Any]) -> Listing:
    visible: list[str] = []
    hidden: list[str] = []
    for name in names:
        group = hidden if any(map(is_hidden, name.split("/"))) else visible
        group.append(name)
    return Listing(path, visible, fetch, hidden)


def _zip(path: Path, stack: contextlib.ExitStack) -> Listing:
    archive = stack.enter_context(zipfile.ZipFile(path))
    limits = _Limits(path)
    members = {}
    for member in archive.infolist():
        name = _tidy(_zip_name(member))
        limits.add(name, member.file_size)
        if member.flag_bits & ZIP_ENCRYPTED:
            raise InputError(f"{path} has a password; unpack it first")
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise InputError(f"{path} is compressed by another method than deflate; unpack it first")
        if not member.filename.endswith(("/", "\\")):
            members[name] = member

    def fetch(name: str) -> bytes | UnreadableError:
        try:
            with archive.open(members[name]) as file:
                return file.read(members[name].file_size + 1)  # no more than its header promised
        except DAMAGE as error:
            return UnreadableError(str(error))

    return _listing(path, members, fetch)


def _zip_name(member: zipfile.ZipInfo) -> str:
    """macOS writes UTF-8 names without saying so."""
    if not member.flag_bits & ZIP_UTF8:
        with contextlib.suppress(UnicodeError):
            return member.filename.encode("cp437").decode()
    return member.filename


class _Member(tarfile.TarInfo):
    def _proc_member(self, archive: tarfile.TarFile) -> tarfile.TarInfo:
        """tarfile's hook for subclasses. It would read a long name or an extended header of any size into memory."""
        if self.type not in tarfile.REGULAR_TYPES and self.size > MAX_HEADER_BYTES:
            raise tarfile.TarError("a header is too long")
        return super()._proc_member(archive)  # type: ignore[misc]


def _require_end(archive: Any) -> None:
    """tarfile takes a damaged or missing header for the end. The true end is zeros."""
    rest = archive.fileobj.read(MAX_HEADER_BYTES)
    if not rest or any(rest[: tarfile.BLOCKSIZE]):
        raise tarfile.TarError("the end is missing")


def _tar(path: Path, stack: contextlib.ExitStack) -> Listing:
    """A compressed tar can only be read forwards, so one pass copies its pictures to a nameless temporary file."""
    archive = stack.enter_context(tarfile.open(path, tarinfo=_Member))  # noqa: SIM115
    plain = isinstance(archive.fileobj, io.BufferedReader)
    store = stack.enter_context(path.open("rb") if plain else tempfile.TemporaryFile())  # noqa: SIM115
    limits = _Limits(path)
    places: dict[str, tuple[int, int]] = {}  # each file's offset in `store`, and its size
    links: dict[str, str] = {}
    for member in archive:
        name = _tidy(member.name)
        limits.add(name, member.size)
        if member.islnk():
            links[name] = _tidy(member.linkname)
        elif member.issym():
            links[name] = _tidy(posixpath.join(posixpath.dirname(name), member.linkname))
        elif member.isfile():
            offset = member.offset_data if plain else store.tell()
            if not plain and _is_needed(name):
                _copy(archive.extractfile(member), store)
            places[name] = (offset, member.size if plain or _is_needed(name) else 0)
    _require_end(archive)

    def fetch(name: str) -> bytes | UnreadableError:
        target = links.get(name, name)
        if target not in places:
            return UnreadableError("it is a link to nothing in the archive")
        offset, size = places[target]
        store.seek(offset)
        return store.read(size)

    return _listing(path, places.keys() | links.keys(), fetch)


def _copy(member: Any, store: io.BufferedIOBase) -> None:
    with writing(tempfile.gettempdir()):
        shutil.copyfileobj(member, store)
        store.flush()
