"""A spliced function does what it did, as itself."""

import gc
import importlib
import shutil
import sys
import tempfile
import threading
import types
import warnings
import zipfile

import pytest

from gpuflow.probes.core.definitions import parsed
from gpuflow.probes.core.patches import Patches
from gpuflow.probes.core.splicing import last, leading, spliced, whole
from gpuflow.probes.core.wrapping import FAILED, wrapped

heard = []
total = 0


def listening():
    def template(value):
        result = "failed"
        try:
            return (result := whole())
        finally:
            heard.append((value, result))

    return template


@pytest.fixture
def splice():
    heard.clear()
    originals = {}

    def apply(function, template):
        originals[function] = function.__code__
        function.__code__ = spliced(function, template)

    yield apply
    for function, code in originals.items():
        function.__code__ = code


class Base:
    def method(self, value):
        return value + 1


class Child(Base):
    __private = 10

    def method(self, value, *, result=100):
        """Its names collide with the template's, and it needs its class."""
        global total
        total += 1

        def inner():
            return value

        if value is None:
            return None
        text = """
at the margin"""
        return super().method(inner()) + self.__private + result + len(text)


def factorial(value):
    if value > 1:
        return value * factorial(value - 1)
    return 1 // value, sys._getframe(1).f_code.co_name


def no_result(value):
    heard.append("first")
    heard.append("second")


def test_a_method_keeps_its_class_globals_and_text(splice):
    expected, before = Child().method(1), total
    splice(Child.method, listening())
    assert (Child().method(1), Child().method(None), total) == (expected, None, before + 2)
    assert heard == [(1, expected), (None, None)]


def test_no_frame_is_added_and_an_error_keeps_its_line(splice):
    line = factorial.__code__.co_firstlineno + 3
    splice(factorial, listening())
    assert factorial(1) == (1, "test_no_frame_is_added_and_an_error_keeps_its_line")
    with pytest.raises(ZeroDivisionError) as failure:
        factorial(0)
    assert [entry.lineno + 1 for entry in failure.traceback[1:]] == [line]
    assert heard[-1] == (0, "failed")


def test_a_template_can_come_before_the_last_statement(splice):
    def template():
        leading()
        heard.append("between")
        return last()

    splice(no_result, template)
    assert (no_result(0), heard) == (None, ["first", "between", "second"])


def test_what_cannot_be_spliced_is_refused(tmp_path):
    file, names = tmp_path / "library.py", {}
    file.write_text("def function(value):\n    return value + 2\n\ndef other(name):\n    return name\n")
    exec(compile(file.read_text().replace("2", "1"), str(file), "exec"), names)
    for function, why in [
        (names["function"], "differs from its source"),
        (names["other"], "no parameter value"),
        (eval("lambda value: 1"), "no source"),
    ]:
        with pytest.raises(ValueError, match=why):
            spliced(function, listening())


def test_parsing_gives_no_other_thread_a_turn():
    collections, text = [], "x = [1, 2]\n" * 50_000
    gc.collect()
    gc.callbacks.append(lambda stage, _: collections.append(stage))
    try:
        parsed(text)
        during = len(collections)
    finally:
        gc.callbacks.pop()
    assert during <= 2  # the start and the stop of one that falls due afterwards
    assert gc.isenabled()


@pytest.mark.parametrize(
    ("loaded", "on_disk"),
    [
        ("value + 1", "value - 1"),
        ("value < 1", "value <= 1"),
        ("'mean'", "'sum'"),
        ("True", "False"),
        ("1", "True"),
        ("(1, 'a')", "(1, 'b')"),
        ("value and 1", "value or 1"),
        ("max(value, len)", "max(len, value)"),
        ("dict(one=value)", "dict(two=value)"),
        ("lambda: value + 1", "lambda: value * 1"),
        ("value in {1, 2}", "value in {1, 3}"),
    ],
)
def test_any_change_on_disk_is_noticed(tmp_path, loaded, on_disk):
    file, names, text = tmp_path / "library.py", {}, "def function(value):\n    return {}\n"
    file.write_text(text.format(loaded))
    exec(compile(file.read_text(), str(file), "exec"), names)
    assert spliced(names["function"], listening())
    file.write_text(text.format(on_disk))
    with pytest.raises(ValueError, match="differs from its source"):
        spliced(names["function"], listening())


def test_no_unchanged_function_is_taken_for_a_changed_one():
    def template():
        return whole()

    functions = [one for module in (shutil, threading, tempfile) for one in vars(module).values()]
    functions = [one for one in functions if type(one) is types.FunctionType and one.__code__.co_filename[0] != "<"]
    functions = [one for one in functions if one.__qualname__ == one.__code__.co_name != "<lambda>"]
    assert len([spliced(function, template) for function in functions]) > 50


def test_a_function_in_a_zip_file_is_spliced(tmp_path, monkeypatch, splice):
    with zipfile.ZipFile(tmp_path / "library.zip", "w") as archive:
        archive.writestr("zipped_library.py", "def function(value):\n    return value + 1\n")
    monkeypatch.syspath_prepend(tmp_path / "library.zip")
    splice(function := importlib.import_module("zipped_library").function, listening())
    assert (function(1), heard) == (2, [(1, 2)])


def test_another_tools_wrapper_is_left_alone(monkeypatch):
    def wrapper(self, timeout=None):
        return True

    monkeypatch.setattr(threading.Condition, "wait", wrapper)
    with pytest.raises(TypeError, match="not threading's own"):
        Patches().splice("wait for a thread", listening())


def test_a_wrapped_function_keeps_its_warnings_and_its_errors():
    def library(value):
        warnings.warn("old", stacklevel=2)
        return 1 / value

    results = []
    call = wrapped(library, lambda value: results.append, "pause")
    with pytest.warns(UserWarning) as caught, pytest.raises(ZeroDivisionError) as failure:
        call(call(1) - 1)
    assert {warning.filename for warning in caught} == {__file__}
    assert ([entry.name for entry in failure.traceback[1:]], results) == (["library"], [1, FAILED])


def test_parsing_neither_warns_nor_makes_the_jobs_warnings_show_again():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        for _ in range(3):
            warnings.warn("once", stacklevel=1)
            parsed(r"pattern = '\d'")
    assert [str(warning.message) for warning in caught] == ["once"]
