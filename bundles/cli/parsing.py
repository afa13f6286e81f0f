"""Extensions of click that accept the option syntax of `python -m monai.bundle run`."""

import ast
import json
import math
import os
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from bundles.utils.errors import FLAG_VALUES


def normalize_option_name(name: str) -> str:
    """Return `name` with underscores, so that `--output-dir` means `--output_dir`."""
    return name.replace("-", "_")


CONTEXT_SETTINGS = {
    "help_option_names": ["-h", "--help"],
    "max_content_width": 100,
    "show_default": True,
    "token_normalize_func": normalize_option_name,
}


class BooleanType(click.ParamType[bool | str]):
    """True or False. An option of this type without a value is True.

    Args:
        keywords: further accepted values, such as "auto", which are returned as text.
    """

    name = "boolean"

    def __init__(self, *keywords: str) -> None:
        self.values: dict[str, bool | str] = {**FLAG_VALUES, **{keyword: keyword for keyword in keywords}}
        self.choices = ["True", "False", *keywords]

    def get_metavar(self, param: click.Parameter, ctx: click.Context) -> str:
        return f"[{'|'.join(self.choices)}]"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> bool | str:
        text = str(value).lower()
        if text not in self.values:
            self.fail(f"expected {' or '.join(self.choices)}, got {value!r}.", param, ctx)
        return self.values[text]


class FiniteFloatType(click.ParamType[float]):
    """A number other than `inf` and `nan`."""

    name = "float"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        number = click.FLOAT.convert(value, param, ctx)
        if not math.isfinite(number):
            self.fail(f"expected a finite number, got {value!r}.", param, ctx)
        return number


class PathListType(click.ParamType[str | list[Path]]):
    """One path, or a list such as "['a','b']". The name of an existing file is never parsed as a list."""

    name = "path"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str | list[Path]:
        if isinstance(value, str) and value.startswith("[") and not os.path.lexists(value):
            with suppress(SyntaxError, ValueError):
                return [Path(str(path)).expanduser() for path in ast.literal_eval(value)]
        return value


class NameListType(click.ParamType[list[str]]):
    """Comma-separated names, or a list such as "['a','b']", in which a name may contain a comma."""

    name = "names"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> list[str]:
        if value.startswith("["):
            with suppress(SyntaxError, ValueError):
                return [str(name).strip() for name in ast.literal_eval(value)]
        return [name.strip() for name in value.split(",")]


class DictionaryType(click.ParamType[dict[str, Any]]):
    """A dictionary in JSON or Python syntax. As for `monai.bundle`, simple strings need no quotes."""

    name = "dict"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> dict[str, Any]:
        from fire.parser import DefaultParseValue

        try:
            dictionary = json.loads(value)  # first, because fire reads JSON's `false` as a non-empty string
        except ValueError:
            dictionary = DefaultParseValue(value)
        if not isinstance(dictionary, dict):
            self.fail(f"expected a dictionary such as \"{{'csi': False}}\", got {value!r}.", param, ctx)
        return dictionary


class Command(click.Command):
    """A command whose boolean options take an optional value, and whose arguments can also be passed by name.

    click's own optional values would consume the argument in `--tta BUNDLE`.
    """

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        parameters = {parameter.name: parameter for parameter in self.params if parameter.nargs == 1}
        pending_args = deque(args)
        normalized_args = []
        named_arguments = {}
        while pending_args and pending_args[0] != "--":
            argument = pending_args.popleft()
            flag, separator, value = argument.partition("=")
            parameter = parameters.get(normalize_option_name(flag[2:])) if flag.startswith("--") else None
            if parameter is None:
                normalized_args.append(argument)
                continue
            if not separator:
                value = _pop_value(ctx, parameter, flag, pending_args)
            if isinstance(parameter, click.Argument):
                named_arguments[parameter.name] = value
            else:
                normalized_args.append(f"{flag}={value}")
        ctx.default_map = named_arguments
        remaining_args = super().parse_args(ctx, [*normalized_args, *pending_args])
        for name in named_arguments:
            if ctx.get_parameter_source(name) is click.ParameterSource.COMMANDLINE:
                ctx.fail(f"{name.upper()} is given both as an argument and as '--{name}'.")
        return remaining_args


def _pop_value(context: click.Context, parameter: click.Parameter, flag: str, pending_args: deque[str]) -> str:
    """Remove and return the value that follows `flag`, which is "True" for a boolean option without one."""
    if isinstance(parameter.type, BooleanType):
        has_value = bool(pending_args) and pending_args[0].lower() in parameter.type.values
        return pending_args.popleft() if has_value else "True"
    if not pending_args or pending_args[0].startswith("--"):
        context.fail(f"Option {flag!r} requires a value.")
    return pending_args.popleft()
