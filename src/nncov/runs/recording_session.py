"""The recorders of one pytest session."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any

from nncov.config.options import ModelOptions
from nncov.config.specs import NUMERIC_OPTIONS, parse_numbers
from nncov.io.user_code import load_module
from nncov.runs.recorder import Recorder, record
from nncov.runs.run import Run

# These describe the suite's files or how to build the model, and the tests do both themselves.
_NOT_FOR_RECORDING = ("weights", "labels", "limit", "device", "batch_size")


class Recorders:
    def __init__(self, settings: Mapping[str, Any]) -> None:
        for plugin in settings.get("plugins", ()):
            load_module(plugin)
        taken = (ModelOptions.__annotations__.keys() | {"train", "profile", "criteria"}) - set(_NOT_FOR_RECORDING)
        self._defaults = {key: value for key, value in settings.items() if key in taken}
        for key in self._defaults.keys() & set(NUMERIC_OPTIONS):
            self._defaults[key] = parse_numbers(key, self._defaults[key])
        if "profile" in self._defaults:
            self._defaults.pop("train", None)
        self._active: dict[int, tuple[Any, str, Recorder]] = {}
        self._exits = ExitStack()

    def start(self, model: Any, name: str | None, options: Mapping[str, Any]) -> Recorder:
        """The model's recorder, which lasts to the end of the session."""
        if id(model) not in self._active:
            defaults = dict(self._defaults)
            if options.keys() & {"train", "profile"}:
                defaults = {key: value for key, value in defaults.items() if key not in ("train", "profile")}
            recorder = self._exits.enter_context(record(model, **{**defaults, **options}))
            self._active[id(model)] = model, name or type(model).__name__, recorder
        return self._active[id(model)][2]

    def finish(self) -> Iterator[tuple[str, Run]]:
        self._exits.close()
        return ((name, recorder.run) for _, name, recorder in self._active.values())
