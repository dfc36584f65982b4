"""Stops a trial before it changes a file, where no copy-on-write view is to be had.

Runs inside the job, on the standard library alone. An audit hook does the stopping. New folders and logs, which
scripts make before their first step, are diverted into scratch space so that the trial gets as far as training.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import io
import json
import os
import re
import shlex
import sys
from typing import TYPE_CHECKING, Any, NoReturn

from gpuflow.probes.core.imports import watch_import

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

VARIABLE = "GPUFLOW_GUARD"  # holds the scratch folder
SETTINGS_FILE, STOP_FILE, DIVERTED_FOLDER = "guard.json", "stopped-write", "diverted"
SHARED_MEMORY = "/dev/shm"
STOP_STATUS = 75

_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_OWN_STREAM = re.compile(r"/dev/(stdout|stderr|fd/[12])|/proc/self/fd/[12]|(?i:nul|con)")
_DISPOSABLE = re.compile(r"\.(log|lock)$")
_LOG_LIKE = re.compile(r"\.(txt|out|err|csv|tsv|jsonl?|ya?ml|png|jpg)$|\.tfevents\.")
# For each audit event: the positions of each path that it changes, and of the folder descriptor it is relative to.
_ENTRY_EVENTS = {
    "os.rename": ((1, 3), (0, 2)),
    "os.link": ((1, 3), (0, 2)),
    "os.symlink": ((1, 2),),
}
_EXISTING_ENTRY_EVENTS = {"os.remove", "os.rmdir"}
_CONTENT_EVENTS = {"os.truncate", "os.chmod", "os.chown", "os.utime", "os.setxattr", "os.removexattr"}
_COMMAND_EVENTS = {"subprocess.Popen": 1, "os.system": 0, "os.exec": 1, "os.posix_spawn": 1, "os.spawn": 2}
_EVENTS = frozenset(("open", "os.mkdir", *_ENTRY_EVENTS, *_EXISTING_ENTRY_EVENTS, *_CONTENT_EVENTS, *_COMMAND_EVENTS))
_CHANGE_EVERY_ARGUMENT = {"rm", "rmdir", "unlink", "mv", "tee", "truncate", "shred", "touch", "gzip", "gunzip"}
_CHANGE_EVERY_ARGUMENT_ON_WINDOWS = {"del", "erase", "rd", "move", "ren"}
_CHANGE_LAST_ARGUMENT = {"cp", "ln", "rsync", "scp", "install", "copy", "xcopy"}
_SHELLS = {"sh", "bash", "dash", "zsh"}
# Functions that write from native code, by module: their name, and the position and keyword of their path.
_NATIVE_WRITERS = {
    "torch.serialization": ("_open_zipfile_writer_file.__init__", 1, "name"),
    "torch.jit._script": ("RecursiveScriptModule.save", 1, "f"),
    "safetensors": ("serialize_file", 1, "filename"),
    "pyarrow.parquet": ("ParquetWriter.__init__", 1, "where"),
    "cv2": ("imwrite", 0, "filename"),
}

_installed = False
before_stop: list[Callable[[], None]] = []


def install() -> None:
    """Guard this process, if it is part of a trial."""
    global _installed
    scratch = os.environ.get(VARIABLE)
    if not scratch or _installed:
        return
    _installed = True
    guard = _Guard(scratch)
    sys.addaudithook(guard.audit)
    _Diversion(guard).install()
    _NativeWriters(guard).install()


def _within(path: str, folder: str) -> bool:
    return os.path.normcase(path + os.sep).startswith(os.path.normcase(folder.rstrip(os.sep) + os.sep))


def _is_path(value: object) -> bool:
    return isinstance(value, (str, bytes, os.PathLike))


# Kept from before the diversion replaces it, to tell what is really on disk.
_real_lstat = os.lstat


def _really_exists(path: str) -> bool:
    try:
        _real_lstat(path)
    except (OSError, ValueError):
        return False
    return True


def _entry(path: Any, folder_descriptor: int | None = None) -> str:
    """The absolute path of a folder entry itself, even if it is a link."""
    name = os.fsdecode(path)
    if folder_descriptor is not None and folder_descriptor >= 0:
        name = os.path.join(_folder_of(folder_descriptor), name)
    folder, base = os.path.split(name.rstrip(os.sep) or name)
    return os.path.normpath(os.path.join(os.path.realpath(folder), base))


def _folder_of(descriptor: int) -> str:
    if sys.platform == "darwin":
        import fcntl

        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
    return f"/proc/self/fd/{descriptor}"


class _Guard:
    """Knows which paths may change, and ends the process before any other does."""

    def __init__(self, scratch: str) -> None:
        self.scratch = os.path.realpath(scratch)
        try:
            with open(os.path.join(scratch, SETTINGS_FILE), encoding="utf-8") as file:
                settings = json.load(file)
        except (OSError, ValueError):
            settings = {}  # the guard is then stricter, never absent
        self.temporary_folders: list[str] = settings.get("temporary_folders", [])
        self.already_shared: list[str] | None = settings.get("already_in_shared_memory")

    def may_change(self, path: str) -> bool:
        if _within(path, self.scratch) or "__pycache__" in path.split(os.sep):
            return True
        if path.startswith(SHARED_MEMORY + "/"):
            return self.already_shared is not None and path.split("/")[3] not in self.already_shared
        return path.startswith(("/dev/", "/proc/", "\\\\.\\"))

    def check(self, path: str) -> None:
        if not self.may_change(path):
            self.stop(path)

    def check_content(self, path: Any) -> None:
        """Check a write that follows links. Pipes and terminals hold nothing that could be lost."""
        if not _is_path(path) or _OWN_STREAM.fullmatch(os.fsdecode(path)):
            return
        real = os.path.realpath(os.fsdecode(path))
        if os.path.isfile(real) or not os.path.exists(real):
            self.check(real)

    def stop(self, path: str) -> NoReturn:
        try:
            for save in before_stop:
                save()
            # Of several ranks, the first to be stopped names the path.
            with open(os.path.join(self.scratch, STOP_FILE), "xb") as file:
                file.write(os.fsencode(path))
        finally:
            # An exception could be caught, and exit handlers save checkpoints.
            os._exit(STOP_STATUS)

    def audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _EVENTS:
            return
        if event == "open":
            if arguments[2] & _WRITE_FLAGS:
                self.check_content(arguments[0])
        elif event in _CONTENT_EVENTS:
            self.check_content(arguments[0])
        elif event == "os.mkdir":
            if not _really_exists(path := _entry(arguments[0], arguments[2])):
                self.check(path)
        elif event in _EXISTING_ENTRY_EVENTS:
            if _really_exists(path := _entry(arguments[0], arguments[1])):
                self.check(path)
        elif event in _ENTRY_EVENTS:
            for position, descriptor in _ENTRY_EVENTS[event]:
                self.check(_entry(arguments[position], arguments[descriptor]))
        else:
            cwd = arguments[2] if event == "subprocess.Popen" else None
            for target in _command_targets(arguments[_COMMAND_EVENTS[event]]):
                if not _OWN_STREAM.fullmatch(target):
                    self.check(os.path.realpath(os.path.join(os.fsdecode(cwd or "."), os.path.expanduser(target))))


def _command_targets(command: Any) -> Iterator[str]:
    """The paths that a command plainly changes. Any program may change more, which only the kernel can see."""
    if _is_path(command):
        yield from _shell_targets(os.fsdecode(command))
        return
    words = [os.fsdecode(word) for word in command]
    program = os.path.basename(words[0]) if words else ""
    options = [word for word in words[1:] if word.startswith("-")]
    operands = [word for word in words[1:] if not word.startswith("-")]
    if program in _SHELLS and operands and any(re.fullmatch("-[a-z]*c", option) for option in options):
        yield from _shell_targets(operands[0])
    elif program in _CHANGE_EVERY_ARGUMENT or (os.name == "nt" and program in _CHANGE_EVERY_ARGUMENT_ON_WINDOWS):
        yield from operands
    elif program in _CHANGE_LAST_ARGUMENT or (program == "sed" and any(o.startswith("-i") for o in options)):
        yield from operands[-1:]
    elif program == "find" and "-delete" in options:
        yield from operands[:1]


def _shell_targets(line: str) -> Iterator[str]:
    if os.name == "nt":
        line = re.sub(r'(?i)^\S*cmd\.exe /c "(.*)"$', r"\1", line)
    lexer = shlex.shlex(os.path.expandvars(line).replace("\n", " ; "), posix=os.name != "nt", punctuation_chars=True)
    lexer.whitespace_split = True
    words: list[str] = []
    with contextlib.suppress(ValueError):  # unbalanced quotes, which the shell will refuse too
        for token in lexer:
            if token in (">", ">>", "&>", "&>>", ">|", ">&"):
                if words and words[-1].isdigit():
                    words.pop()
                if (target := lexer.get_token()) and token != ">&":
                    yield target
            elif token in (";", "&&", "||", "|", "&", "(", ")"):
                yield from _command_targets(words)
                words = []
            else:
                words.append(token)
    yield from _command_targets(words)


class _Replacement:
    """Stands in for a built-in function. Unlike a plain function, it does not bind when a class stores it."""

    def __init__(self, original: Any, replacement: Callable[..., Any]) -> None:
        functools.update_wrapper(self, original)
        self._original, self._replacement = original, replacement
        if self.__module__ in ("posix", "nt"):  # pickle finds a function by its module and name
            self.__module__ = "os"

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if not arguments:  # the audit hook still guards a path that is given by keyword
            return self._original(**keywords)
        return self._replacement(self._original, *arguments, **keywords)

    def __reduce__(self) -> str:
        return str(self._original.__name__)


class _Diversion:
    """Keeps new folders, logs and temporary files in scratch space, while the job finds them where it put them."""

    def __init__(self, guard: _Guard) -> None:
        self.guard = guard

    def install(self) -> None:
        replacements: dict[str, Callable[..., Any]] = {"open": self.open_descriptor, "mkdir": self.mkdir}
        replacements.update(dict.fromkeys(("stat", "listdir", "scandir", "chdir"), self.look_up))
        replacements.update(dict.fromkeys(("remove", "unlink", "rmdir", "chmod", "utime"), self.change))
        for name, replacement in replacements.items():
            original = getattr(os, name)
            setattr(os, name, _Replacement(original, replacement))
            # shutil picks its safe code paths by looking functions up in these sets.
            for supported in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
                if original in supported:
                    supported.add(getattr(os, name))
        open_file = _Replacement(io.open, self.open_file)
        for module in ("builtins", "io", "_io"):
            vars(sys.modules[module])["open"] = open_file
        if os.name == "nt":  # there these do not go through os.stat
            for name in ("exists", "isdir", "isfile"):
                setattr(os.path, name, getattr(sys.modules["genericpath"], name))

    def twin(self, path: str) -> str:
        drive, rest = os.path.splitdrive(path)
        return os.path.join(self.guard.scratch, DIVERTED_FOLDER, re.sub(r"\W", "", drive), rest.lstrip(os.sep))

    def existing_twin(self, path: Any, keywords: dict[str, Any]) -> str | None:
        if not _is_path(path):
            return None
        twin = self.twin(_entry(path, keywords.get("dir_fd")))
        return twin if _really_exists(twin) else None

    def look_up(self, original: Any, path: Any, *arguments: Any, **keywords: Any) -> Any:
        try:
            return original(path, *arguments, **keywords)
        except FileNotFoundError:
            if (twin := self.existing_twin(path, keywords)) is None:
                raise
        return original(twin, *arguments, **keywords)

    def change(self, original: Any, path: Any, *arguments: Any, **keywords: Any) -> Any:
        return original(self.existing_twin(path, keywords) or path, *arguments, **keywords)

    def mkdir(self, original: Any, path: Any, *arguments: Any, **keywords: Any) -> Any:
        entry = _entry(path, keywords.get("dir_fd"))
        if not self.guard.may_change(entry) and not _really_exists(entry):
            path = self._make_way(entry)
        return original(path, *arguments, **keywords)

    def open_file(self, original: Any, file: Any, mode: str = "r", *arguments: Any, **keywords: Any) -> Any:
        if not set(mode) & set("wax+"):
            return self.look_up(original, file, mode, *arguments, **keywords)
        return original(self._for_writing(file, "a" in mode), mode, *arguments, **keywords)

    def open_descriptor(self, original: Any, path: Any, flags: int, *arguments: Any, **keywords: Any) -> Any:
        if not flags & _WRITE_FLAGS:
            return self.look_up(original, path, flags, *arguments, **keywords)
        if keywords.get("dir_fd") is not None:  # the audit event leaves the descriptor out
            path = _entry(path, keywords["dir_fd"])
        return original(self._for_writing(path, bool(flags & os.O_APPEND)), flags, *arguments, **keywords)

    def _for_writing(self, path: Any, appending: bool) -> Any:
        if not _is_path(path) or _OWN_STREAM.fullmatch(os.fsdecode(path)):
            return path
        real = os.path.realpath(os.fsdecode(path))
        if self.guard.may_change(real):
            return path
        name, new = os.path.basename(real), not _really_exists(real)
        is_log = _DISPOSABLE.search(name) or (_LOG_LIKE.search(name) and (new or appending))
        return self._make_way(real) if is_log or self._is_fresh_temporary(real) else path

    def _is_fresh_temporary(self, path: str) -> bool:
        return any(
            not _really_exists(os.path.join(folder, os.path.relpath(path, folder).split(os.sep)[0]))
            for folder in self.guard.temporary_folders
            if _within(path, folder)
        )

    def _make_way(self, path: str) -> str:
        if not os.path.isdir(os.path.dirname(path)):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        os.makedirs(os.path.dirname(self.twin(path)), exist_ok=True)
        return self.twin(path)


class _NativeWriters:
    """Puts a check before the libraries' functions that write without an audit event."""

    def __init__(self, guard: _Guard) -> None:
        self.guard = guard
        self.patches: dict[str, Callable[[Any], None]] = dict.fromkeys(_NATIVE_WRITERS, self._patch_writer)
        self.patches.update({"h5py": self._patch_h5py, "sqlite3.dbapi2": self._patch_sqlite})

    def install(self) -> None:
        for name in self.patches:
            watch_import(name, functools.partial(self._patch, name))

    def _patch(self, name: str) -> None:
        with contextlib.suppress(AttributeError):  # a version that lacks the function
            self.patches[name](sys.modules[name])

    def _patch_writer(self, module: Any) -> None:
        name, position, keyword = _NATIVE_WRITERS[module.__name__]
        *owners, attribute = name.split(".")
        owner = functools.reduce(getattr, owners, module)
        original = getattr(owner, attribute)

        @functools.wraps(original)
        def checked(*arguments: Any, **keywords: Any) -> Any:
            self.guard.check_content(arguments[position] if len(arguments) > position else keywords.get(keyword))
            return original(*arguments, **keywords)

        setattr(owner, attribute, checked)

    def _patch_h5py(self, module: Any) -> None:
        original = module.File.__init__

        @functools.wraps(original)
        def checked(file: Any, name: Any, mode: str | None = "r", *arguments: Any, **keywords: Any) -> None:
            if mode not in ("r", None):
                self.guard.check_content(name)
            original(file, name, mode, *arguments, **keywords)

        module.File.__init__ = checked

    def _patch_sqlite(self, module: Any) -> None:
        original = module.connect
        # Datasets are read through writable connections, so the first change counts and not the opening.
        changes = (module.SQLITE_INSERT, module.SQLITE_UPDATE, module.SQLITE_DELETE, module.SQLITE_ALTER_TABLE)

        @functools.wraps(original)
        def connect(database: Any, *arguments: Any, **keywords: Any) -> Any:
            connection = original(database, *arguments, **keywords)
            name = os.fsdecode(database)
            path = re.sub(r"^file:(//)?|\?.*", "", name) if name.startswith("file:") else name
            if path in ("", ":memory:") or "mode=memory" in name:
                return connection
            path = os.path.realpath(path)

            def authorize(action: int, first: object, second: object, schema: str | None, trigger: object) -> int:
                if action in changes and schema != "temp":
                    self.guard.check(path)
                return int(module.SQLITE_OK)

            connection.set_authorizer(authorize)
            return connection

        module.connect = connect
