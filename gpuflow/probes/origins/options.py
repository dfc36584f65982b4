"""The command-line options that the job really has, and the values that it got for them."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from gpuflow.probes.core.objects import attributes
from gpuflow.probes.core.patches import Patches
from gpuflow.probes.core.safety import guarded
from gpuflow.probes.core.wrapping import FAILED, End

Flag = dict[str, str | bool]  # the fields of the record's `Flag`
PLAIN = (bool, int, float, str, type(None))
_SETTING = re.compile(r"\d{1,4}|True|False|None|no|(fp|float)32|32-true|max_length|eager")


class Option(NamedTuple):
    flag: Flag
    value: object


parsed: dict[str, Option] = {}  # by argparse, under the attribute that holds each value
_spellings: dict[str, list[str]] = {}
parsed_by_transformers: set[str] = set()


@guarded("command line")
def watch_argparse() -> None:
    """A parser is usually gone by the time a loader is built, so its options are noted as it parses."""

    def parsing(parser: Any, args: Any = None, *_: Any, **__: Any) -> End:
        return lambda result: None if result is FAILED else _note(parser, args, result[0])

    patches = Patches()
    patches.apply()
    patches.wrap("options", parsing, "command line")


def _note(parser: Any, words: Any, namespace: Any) -> None:
    if not (words is None or (type(words) is list and set(words) <= set(sys.argv))):
        return  # no command line reaches this parser
    values = attributes(namespace)
    actions = attributes(parser).get("_actions", ())
    takes_the_rest = {"leads": True} if any(action.nargs in ("A...", "...") for action in actions) else {}
    for action in actions:
        if action.option_strings and type(value := values.get(action.dest, ...)) in PLAIN:
            known = parsed[action.dest].flag if action.dest in parsed else {}  # --x and --no-x may be two actions
            _spellings[action.dest] = list(action.option_strings)
            flag = {**known, **_flag_of(action, value)}
            parsed[action.dest] = Option(flag and {**flag, **takes_the_rest}, value)
            if any(kind.__name__ == "HfArgumentParser" for kind in type(parser).__mro__):
                parsed_by_transformers.add(action.dest)


def of_settings() -> dict[str, tuple[dict[str, object], object]]:
    """Those whose values are small numbers, switches or the names of modes. No other value may be stored."""
    found = {name: one for name, one in parsed.items() if one.flag and _SETTING.fullmatch(str(one.value))}
    return {name: ({**flag, "aliases": _spellings[name]}, value) for name, (flag, value) in found.items()}


def _flag_of(action: Any, value: object) -> Flag:
    name = _long_name(action.option_strings)
    if type(action).__name__ == "BooleanOptionalAction":
        return {"on": name, "off": f"--no-{name[2:]}"}
    if action.nargs == 0:
        return {"on" if action.const else "off": name} if type(action.const) is bool else {}
    if action.type is None and type(value) is not str:
        return {}  # it would hand the job a string
    return {"on": f"{name} True"} if action.type is bool else {"prefix": f"{name} "}  # bool("False") is true


def _long_name(names: Sequence[str]) -> str:
    return next((name for name in names if name.startswith("--")), names[0])


def of_click(name: str) -> Option | None:
    """An option of the Click command that is running."""
    context = sys.modules["click"].get_current_context(silent=True) if "click" in sys.modules else None
    for parameter in context.command.params if context else ():
        if context and parameter.name == name and parameter.param_type_name == "option":
            flag: Flag = {"prefix": f"{_long_name(parameter.opts)} "}
            if parameter.is_flag:
                flag = {"on" if parameter.flag_value else "off": _long_name(parameter.opts)}
                flag |= {"off": _long_name(parameter.secondary_opts)} if parameter.secondary_opts else {}
            return Option(flag, context.params.get(name))
    return None


def of_hydra(config: Any, path: Sequence[object]) -> Option | None:
    """Read from the nodes themselves, since looking a value up would run the job's resolvers."""
    for key in path:
        if (config := _members(config).get(key)) is None:
            return None
    return Option({"prefix": f"{'.'.join(map(str, path))}="}, attributes(config).get("_val"))


def hydra_targets(config: Any, name: str, path: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    """The paths of the nodes that `instantiate` turns into a class of this name."""
    for key, node in _members(config).items():
        if key == "_target_" and str(attributes(node).get("_val")).endswith(f".{name}"):
            yield path
        yield from hydra_targets(node, name, (*path, key))


def _members(node: Any) -> dict[Any, Any]:
    content = attributes(node).get("_content")
    return content if type(content) is dict else {}
