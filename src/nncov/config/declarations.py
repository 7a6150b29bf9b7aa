"""How an option is declared, checked and looked up."""

import inspect
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, ValidationError

from nncov.config.value_types import Notation
from nncov.errors import UsageError, option, suggest_choice

REQUIRED: Any = ...

OptionsT = TypeVar("OptionsT", bound="Options")


def declare(default: Any, help: str, *, name: str | None = None, **details: Any) -> Any:
    """Declare an option in a subclass of `Options`. Its type is one of those in `value_types.py`.

    Args:
        default: The value if the option is left out or None, or `REQUIRED`.
        help: Whole sentences that suit both `--help` and `help()`. The default is added to them.
        name: The option's name, if pydantic keeps that name from being an attribute.
        details: Any of the optional fields of `Declaration`.

    Example:
        top: Integer | None = declare(None, "Write only this many rows.", minimum=1, needs=["out"])
    """
    minimum = details.get("minimum")
    maximum = details.get("maximum")
    return Field(default, alias=name, description=help, json_schema_extra=details, ge=minimum, le=maximum)


@dataclass(frozen=True)
class Declaration:
    """A declaration is all that is known about one option."""

    name: str
    attribute: str
    default: Any
    help: str
    heading: str
    notation: Notation
    minimum: int | None = None
    maximum: int | None = None
    needs: list[str] | None = None
    """The option applies only together with one of these."""
    metavar: str | None = None
    flags: list[str] | None = None
    """The names on the command line, if they do not follow from `name`."""
    argument: bool = False
    """Whether the command line takes it by position."""
    command_default: Any = None
    """The default on the command line, or `REQUIRED`, if that differs from Python's."""
    in_python: bool = True

    @property
    def flag_names(self) -> list[str]:
        return self.flags or ["--" + self.name.replace("_", "-")]

    @property
    def placeholder(self) -> str | None:
        return self.metavar or self.notation.metavar

    @property
    def expected(self) -> str:
        """Say what a valid value is, as the end of the sentence "It must be ..."."""
        if self.maximum is not None:
            return f"{self.notation.expected} from {self.minimum:,} to {self.maximum:,}"
        if self.minimum is not None:
            return f"{self.notation.expected} of at least {self.minimum:,}"
        return self.notation.expected

    def describe(self, on_command_line: bool = False) -> str:
        """Return the help, followed by the default."""
        default = self.default
        sentences = [self.help]
        if on_command_line and self.command_default is not None:
            default = self.command_default
        if on_command_line and self.notation.repeatable and not self.argument:
            sentences.append("Repeatable.")
        if default is REQUIRED:
            sentences.append("Required.")
        elif default is True:
            sentences.append("On by default.")
        elif default is not None and default is not False:
            sentences.append(f"Default: {default}.")
        return " ".join(sentences)


@dataclass(frozen=True)
class SharedSetting:
    """Marks a value from the top level of a settings file. Many commands share those, so an unused one is no slip."""

    value: Any


class Options(BaseModel):
    """The base class of every group of options. Wrong values raise `UsageError`, and None means the default."""

    model_config = ConfigDict(frozen=True, defer_build=True, protected_namespaces=(), arbitrary_types_allowed=True)

    heading: ClassVar[str] = "Options"
    """The title under which `--help` lists the options that this class declares."""
    ignored: ClassVar[frozenset[str]] = frozenset()
    """Inherited options that this command has no use for. They have no flag, and give a warning in Python."""

    _shared: frozenset[str] = PrivateAttr(frozenset())

    def __init__(self, /, **keywords: Any) -> None:
        declared = declarations(type(self))
        values = {}
        for name, value in keywords.items():
            if name not in declared:
                raise UsageError(f"Unknown argument '{name}'. {suggest_choice(name, declared)}")
            if isinstance(value, SharedSetting):
                values[name] = value.value
            elif value is not None:
                values[name] = value
        try:
            super().__init__(**values)
        except ValidationError as error:
            name = str(error.errors()[0]["loc"][0])
            if name not in values:
                raise UsageError(f"{option(name)} is required, and was not given.") from None
            value = reprlib.repr(values[name])
            raise UsageError(f"{option(name)} must be {declared[name].expected}, not {value}.") from None
        self._shared = frozenset(name for name, value in keywords.items() if isinstance(value, SharedSetting))

    @classmethod
    def parse(cls: type[OptionsT], keywords: Mapping[str, Any]) -> OptionsT:
        """Check a mapping from option names to values."""
        return cls(**keywords)

    def keywords(self, group: "type[Options] | None" = None) -> dict[str, Any]:
        """Return the options that were given, by name: all of them, or those of one group."""
        return {
            name: getattr(self, declaration.attribute)
            for name, declaration in declarations(group or type(self)).items()
            if declaration.attribute in self.model_fields_set
        }

    def chosen(self) -> list[str]:
        """Return the names of the options that the caller changed from their defaults for this very call."""
        declared = declarations(type(self))
        names = []
        for name, value in self.keywords().items():
            default = declared[name].default
            if name not in self._shared and (default is None or default is REQUIRED or value != default):
                names.append(name)
        return names

    def unused(self) -> dict[str, str]:
        """Map each option that cannot apply to this call to the reason. Subclasses add their own cases."""
        declared = declarations(type(self))
        values = self.keywords()
        reasons = {}
        for name, declaration in declared.items():
            companions = [other for other in declaration.needs or () if other in declared]
            if companions and not any(other in values for other in companions):
                reasons[name] = f"it applies only together with {' or '.join(map(option, companions))}"
        return reasons | dict.fromkeys(self.ignored, "this function does not use it")


@cache
def declarations(options: type[Options]) -> dict[str, Declaration]:
    """Return a class's options by name: its own first, then those of its groups."""
    declared: dict[str, Declaration] = {}
    for group in options.__mro__:
        if not issubclass(group, Options):
            continue
        for attribute in inspect.get_annotations(group):
            field = options.model_fields.get(attribute)
            if field is None:
                continue
            notation = _find_notation([*field.metadata, field.annotation])
            assert notation is not None, f"The type of {attribute} must come from value_types.py."
            name = field.alias or attribute
            default = REQUIRED if field.is_required() else field.default
            heading = "Output" if notation.path_kind in ("output", "document") else group.heading
            details: Any = field.json_schema_extra
            declaration = Declaration(name, attribute, default, field.description or "", heading, notation, **details)
            declared.setdefault(name, declaration)
    return declared


def command_line_declarations(options: type[Options]) -> dict[str, Declaration]:
    """Return the options that a command has as flags or arguments."""
    return {
        name: declaration
        for name, declaration in declarations(options).items()
        if declaration.notation.flag_type is not None and name not in options.ignored
    }


def _find_notation(parts: Any) -> Notation | None:
    """Search the parts of an annotation, such as `Integer | None`, for its notation."""
    for part in parts:
        notation = part if isinstance(part, Notation) else _find_notation(get_args(part))
        if notation is not None:
            return notation
    return None
