"""Gives public functions the signature and the documentation of their options."""

import functools
import inspect
import textwrap
from collections.abc import Callable, Collection
from typing import Any, TypeVar, cast

from nncov.config.declarations import REQUIRED, Options, declarations
from nncov.io.locks import lock_scope

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])

_WIDTH = 100


def takes_options(options: type[Options], shown_as_required: Collection[str] = ()) -> Callable[[FunctionT], FunctionT]:
    """Decorate a function that passes its `**keywords` to `options`, so that `help` lists and explains each of them.

    The Args section is put before the docstring's Returns section. The outputs that the function locks in
    `start_call` are released when it returns.
    """

    def decorate(function: FunctionT) -> FunctionT:
        written = inspect.signature(function)
        parameters = {}
        for name, parameter in written.parameters.items():
            if name in shown_as_required:
                parameters[name] = parameter.replace(default=parameter.empty)
            elif parameter.kind is not parameter.VAR_KEYWORD:
                parameters[name] = parameter
        for name, declaration in declarations(options).items():
            if name not in parameters and declaration.in_python:
                default = inspect.Parameter.empty if declaration.default is REQUIRED else declaration.default
                parameters[name] = inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default)
        vars(function)["__signature__"] = written.replace(parameters=list(parameters.values()))
        description, returns, rest = (inspect.getdoc(function) or "").partition("Returns:")
        function.__doc__ = f"{description}{_args_section(options, parameters)}\n\n{returns}{rest}"

        @functools.wraps(function)
        def call(*args: Any, **keywords: Any) -> Any:
            with lock_scope():
                return function(*args, **keywords)

        return cast(FunctionT, call)

    return decorate


def _args_section(options: type[Options], names: Collection[str]) -> str:
    declared = declarations(options)
    entries = [f"{name}: {declared[name].describe()}" for name in names if name not in options.ignored]
    lines = [textwrap.fill(entry, _WIDTH, initial_indent=" " * 4, subsequent_indent=" " * 8) for entry in entries]
    if options.ignored:
        remark = f"These are accepted, and do not apply here: {', '.join(sorted(options.ignored))}."
        lines += ["", textwrap.fill(remark, _WIDTH)]
    return "\n".join(["Args:", *lines])
