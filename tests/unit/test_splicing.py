"""A spliced function does what it did, as itself."""

import gc
import sys

import pytest

from gpuflow.probes.core.definitions import parsed
from gpuflow.probes.core.splicing import last, leading, spliced, whole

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
