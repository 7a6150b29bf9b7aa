"""Which sites are measured."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from nncov.capture.reduction import REDUCTIONS
from nncov.capture.sites import Key, Role
from nncov.errors import UsageError, suggest_choice


@dataclass(frozen=True)
class CaptureSettings:
    layers: tuple[str, ...] = ()
    activations: bool = False
    reduce: str = "mean"
    trace: str | None = None

    def __post_init__(self) -> None:
        if self.reduce not in REDUCTIONS:
            raise UsageError(f"Unknown reduction '{self.reduce}'. {suggest_choice(self.reduce, REDUCTIONS)}")

    @property
    def role(self) -> Role:
        return "activation" if self.activations else "weighted"

    def wants_module(self, path: str) -> bool:
        """Whether this module's output may turn out to be needed."""
        named = self.trace is not None and self.trace.partition("#")[0] == path
        return bool(path) and (named or any(matches(path, pattern.partition("#")[0]) for pattern in self.layers))


def matches(name: str, pattern: str) -> bool:
    """A module's name also stands for its later calls, such as 'cell#2'."""
    return name == pattern or fnmatchcase(name, pattern) or fnmatchcase(name.partition("#")[0], pattern)


class Selection:
    """A pattern that matches some of the usual layers selects those. Any other selects modules."""

    def __init__(self, settings: CaptureSettings, usual: Iterable[str]) -> None:
        names = list(usual)
        filters = [p for p in settings.layers if any(matches(name, p) for name in names)]
        self._patterns: dict[Role, Sequence[str]] = {
            settings.role: filters if settings.layers else ["*"],
            "module": [p for p in settings.layers if p not in filters],
        }
        self._decided: dict[Key, bool] = {}

    @property
    def module_patterns(self) -> Sequence[str]:
        return self._patterns["module"]

    def __contains__(self, key: Key) -> bool:
        if key not in self._decided:
            role, name = key
            self._decided[key] = any(matches(name, pattern) for pattern in self._patterns.get(role, ()))
        return self._decided[key]
