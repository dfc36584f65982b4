"""Unpacks a compressed file as it is read. Damage ends the reading of a file, and what came before it is kept."""

from __future__ import annotations

import importlib
import io
import itertools
import re
import struct
import tempfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from functools import partial
from typing import IO, Any

from gpuflow.explain.blocks import BLOCK_SIZE

# By module name, since a Python can be built without bz2 or lzma.
_COMPRESSIONS = {
    "gzip": (rb"\x1f\x8b", "gzip"),
    "xz": (rb"\xfd7zXZ\0", "lzma"),
    "bzip2": (rb"BZh[1-9](?:1AY&SY|\x17rE8P)", "bz2"),
}
_UNSUPPORTED = {
    "Zstandard": b"\x28\xb5\x2f\xfd",
    "7-Zip": b"7z\xbc\xaf",
    "LZ4": b"\x04\x22\x4d\x18",
    "RAR": b"Rar!\x1a",
}
_ZIP_ENTRY = b"PK\x03\x04"
_ZIP_HEADER = struct.Struct("<6xHH8xI4xHH")  # flags, method, packed size, lengths of the name and the extras
_ENCRYPTED, _SIZE_FOLLOWS = 0x1, 0x8
_DEEPEST = 3
# A decompressor that meets damage drops the output of that call, so calls are kept small.
_STEP = 1 << 14


class Unpacker:
    """Gives the files in a stream, each as chunks, and remembers the first thing that it could not read."""

    def __init__(self) -> None:
        self.problem: str | None = None

    def files(self, stream: IO[bytes]) -> Iterator[Iterator[bytes]]:
        at_start = stream.seekable() and stream.tell() == 0
        return self._files(iter(partial(stream.read, BLOCK_SIZE), b""), 0, stream if at_start else None)

    def _files(self, chunks: Iterable[bytes], depth: int, file: IO[bytes] | None = None) -> Iterator[Iterator[bytes]]:
        chunks = _in_blocks(chunks)
        head = next(chunks, b"")
        chunks = itertools.chain([head], chunks)
        kind = next((kind for kind, (magic, _) in _COMPRESSIONS.items() if re.match(magic, head)), None)
        if other := next((name for name, magic in _UNSUPPORTED.items() if head.startswith(magic)), None):
            self._note(f"The file is compressed with {other}, which gpuflow cannot read. Unpack it first.")
        elif not kind and not head.startswith(_ZIP_ENTRY):
            yield chunks
        elif depth == _DEEPEST:
            self._note(f"The file is packed more than {_DEEPEST} times over. Unpack it first.")
        elif kind:
            yield from self._files(self._until_damage(kind, _decompressed(kind, chunks)), depth + 1)
        elif file:
            yield from self._zip_files(file, depth + 1)
        else:
            # A zip file's index is at its end, so a pipe has to be kept on disk.
            with tempfile.TemporaryFile() as copy:
                copy.writelines(chunks)
                yield from self._zip_files(copy, depth + 1)

    def _zip_files(self, file: IO[bytes], depth: int) -> Iterator[Iterator[bytes]]:
        try:
            archive = zipfile.ZipFile(file)
        except (zipfile.BadZipFile, NotImplementedError, ValueError):
            self._note("The zip file is cut short or damaged: it has no usable index. Copy it again.")
            yield from self._files(self._until_damage("zip", _salvaged(file)), depth)
            return
        with archive:
            for entry in archive.infolist():
                if entry.flag_bits & _ENCRYPTED:
                    self._note("The zip file is encrypted. Unpack it with its password first.")
                else:
                    yield from self._files(self._until_damage("zip", _unzipped(archive, entry)), depth)

    def _until_damage(self, kind: str, chunks: Iterator[bytes]) -> Iterator[bytes]:
        try:
            yield from chunks
        except EOFError:
            self._note(f"The {kind} file is cut short. Copy it again, or wait until it is complete.")
        except (ImportError, NotImplementedError) as error:
            self._note(f"This Python cannot read the {kind} file ({error}). Unpack it first.")
        except Exception as error:  # each decompressor has its own kinds, with no common base
            self._note(f"The {kind} file is damaged ({error}). Copy it again.")

    def _note(self, problem: str) -> None:
        self.problem = self.problem or problem


class _Reader(io.RawIOBase):
    """Chunks as a file, because the head of a pipe cannot be put back."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self.chunks, self.rest = chunks, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self.rest = self.rest or memoryview(next(self.chunks, b""))
        count = min(len(buffer), len(self.rest))
        buffer[:count], self.rest = self.rest[:count], self.rest[count:]
        return count


def _in_blocks(chunks: Iterable[bytes]) -> Iterator[bytes]:
    pending = b""
    for chunk in chunks:
        pending += chunk
        if len(pending) >= BLOCK_SIZE:
            yield pending
            pending = b""
    if pending:
        yield pending


def _decompressed(kind: str, chunks: Iterator[bytes]) -> Iterator[bytes]:
    with importlib.import_module(_COMPRESSIONS[kind][1]).open(io.BufferedReader(_Reader(chunks))) as file:
        yield from iter(partial(file.read1, _STEP), b"")


def _unzipped(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> Iterator[bytes]:
    with archive.open(entry) as file:
        yield from iter(partial(file.read, _STEP), b"")


def _salvaged(file: IO[bytes]) -> Iterator[bytes]:
    """The contents of a zip file that has lost its index, which zipfile refuses, by the header of each entry."""
    file.seek(0)
    while (header := file.read(_ZIP_HEADER.size)).startswith(_ZIP_ENTRY):
        flags, method, size, name, extras = _ZIP_HEADER.unpack(header)
        file.seek(name + extras, io.SEEK_CUR)
        if flags & _ENCRYPTED or method not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            return
        if method == zipfile.ZIP_DEFLATED:
            yield from _inflated(file)
        elif flags & _SIZE_FOLLOWS:
            yield from iter(partial(file.read, _STEP), b"")
        else:
            while chunk := file.read(min(size, _STEP)):
                size -= len(chunk)
                yield chunk
        if flags & _SIZE_FOLLOWS:
            # The record of sizes has several lengths, none above 24 bytes.
            trailer = file.read(24 + len(_ZIP_ENTRY))
            file.seek(max(0, trailer.find(_ZIP_ENTRY)) - len(trailer), io.SEEK_CUR)


def _inflated(file: IO[bytes]) -> Iterator[bytes]:
    inflater = zlib.decompressobj(-zlib.MAX_WBITS)
    while not inflater.eof and (packed := inflater.unconsumed_tail or file.read(_STEP)):
        yield inflater.decompress(packed, _STEP)
    yield inflater.flush()
    file.seek(-len(inflater.unused_data), io.SEEK_CUR)
