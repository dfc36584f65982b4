"""Compressed logs read like plain ones, from a file or a pipe, and damage is named."""

import bz2
import gzip
import io
import lzma
import random
import sys
import tarfile
import tracemalloc
import zipfile

import pytest

from gpuflow.errors import GpuflowError
from gpuflow.explain import explain_stream, render
from gpuflow.units import MIB

ERROR = b"RuntimeError: CUDA out of memory. Tried to allocate 20.00 MiB. GPU\n"
# Text that hardly compresses, so that half of an archive is about half of the log.
NOISE = random.Random(0).randbytes(150_000).hex("\n", 40).encode() + b"\n"


class Pipe(io.BytesIO):
    def seekable(self):
        return False

    def seek(self, *arguments):
        raise io.UnsupportedOperation("seek")


def zipped(*logs, method=zipfile.ZIP_DEFLATED, sink=io.BytesIO):
    file = sink()
    with zipfile.ZipFile(file, "w", method) as archive:
        for number, log in enumerate(logs):
            archive.writestr(f"logs/{number}.log", log)
    return file.getvalue()


def tarred(*logs, mode="w"):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode=mode) as archive:
        for number, log in enumerate(logs):
            (entry := tarfile.TarInfo(f"logs/{number}.log")).size = len(log)
            archive.addfile(entry, io.BytesIO(log))
    return file.getvalue()


PACKERS = {
    "tar.gz": lambda log: tarred(b"start\n", log, mode="w:gz"),
    "gzip": lambda log: gzip.compress(log, 1),
    "xz": lambda log: lzma.compress(log, preset=0),
    "bzip2": lambda log: bz2.compress(log, 1),
    "zip": zipped,
    "stored zip": lambda log: zipped(b"start\n", log, method=zipfile.ZIP_STORED),
    "streamed zip": lambda log: zipped(b"start\n", log, sink=Pipe),
}
each_format = pytest.mark.parametrize("pack", PACKERS.values(), ids=PACKERS)
each_source = pytest.mark.parametrize("source", [io.BytesIO, Pipe])


@each_format
@each_source
def test_a_compressed_log_is_read(pack, source):
    explanation = explain_stream(source(pack(NOISE + ERROR)))
    assert (explanation.requested, explanation.read_problem) == (20 * MIB, None)


@each_format
def test_a_sound_archive_with_no_error(pack):
    with pytest.raises(GpuflowError, match=r"^Found no out-of-memory error") as raised:
        explain_stream(io.BytesIO(pack(b"")))
    assert raised.value.exit_status == 1


@pytest.mark.parametrize("kind", ["gzip", "xz", "bzip2", "tar.gz"])
@each_source
def test_what_comes_before_a_cut_is_used(kind, source):
    packed = PACKERS[kind](ERROR + NOISE)
    explanation = explain_stream(source(packed[: len(packed) * 2 // 3]))
    assert explanation.requested == 20 * MIB
    assert "cut short" in explanation.read_problem
    assert "cut short" in render(explanation)


@each_format
def test_a_cut_before_the_error_is_named(pack):
    packed = pack(NOISE + ERROR)
    for end in (12, 31, len(packed) // 2):
        with pytest.raises(GpuflowError, match="cut short") as raised:
            explain_stream(io.BytesIO(packed[:end]))
        assert raised.value.exit_status == 2


@each_format
def test_damage_is_named(pack):
    packed = bytearray(pack(NOISE))
    packed[2000:2100] = bytes(100)
    with pytest.raises(GpuflowError, match="damaged"):
        explain_stream(io.BytesIO(packed))


@each_format
def test_damage_anywhere_gives_no_other_exception(pack):
    packed = pack(ERROR)
    for position in range(len(packed)):
        try:
            explain_stream(io.BytesIO(packed[:position] + b"\xff" + packed[position + 1 :]))
        except GpuflowError:
            continue


def test_an_encrypted_file_is_named_and_the_others_are_read():
    def encrypt_first(packed):
        flags = packed.index(b"PK\x01\x02") + 8
        return io.BytesIO(packed[:flags] + b"\x01" + packed[flags + 1 :])

    with pytest.raises(GpuflowError, match="encrypted"):
        explain_stream(encrypt_first(zipped(ERROR)))
    assert "encrypted" in explain_stream(encrypt_first(zipped(NOISE, ERROR))).read_problem


def test_joined_and_nested_files():
    assert explain_stream(io.BytesIO(gzip.compress(b"one\n") + gzip.compress(ERROR))).line == 2
    assert explain_stream(io.BytesIO(zipped(b"one\n", gzip.compress(ERROR.decode().encode("utf-16"))))).line == 2
    with pytest.raises(GpuflowError, match="times over"):
        explain_stream(io.BytesIO(zipped(zipped(zipped(zipped(ERROR))))))


def test_formats_that_cannot_be_read_are_named(monkeypatch):
    with pytest.raises(GpuflowError, match="Zstandard"):
        explain_stream(io.BytesIO(b"\x28\xb5\x2f\xfd" + bytes(20)))
    packed = lzma.compress(ERROR)
    monkeypatch.setitem(sys.modules, "lzma", None)
    with pytest.raises(GpuflowError, match="This Python cannot read the xz file"):
        explain_stream(io.BytesIO(packed))


def test_text_that_starts_like_another_kind_of_file_is_text():
    assert explain_stream(io.BytesIO(b"MZ PK\n" + ERROR)).line == 2


@pytest.mark.parametrize("kind", ["gzip", "xz", "zip"])
def test_memory_stays_flat(kind):
    log = Pipe(PACKERS[kind](b"epoch 3 step 120 loss 0.4312\n" * 800_000 + ERROR))
    tracemalloc.start()
    explanation = explain_stream(log)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert explanation.line == 800_001
    assert peak < 10 * MIB
