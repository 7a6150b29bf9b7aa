"""Finds a model's weights among all that a checkpoint holds, and loads them strictly.

The weights may be in any state dict of the file, and under any prefix of its keys. Both are named by one dotted path,
such as `state_dict.ema.module`, which the user can give after the file's name: `last.ckpt:state_dict.ema.module`.
"""

import os
import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor, nn

from nncov.errors import NncovError, ResultWarning, describe_error, format_list, option
from nncov.io.files import PathLike, write_bytes
from nncov.models.checkpoint_file import StateDict, read_state_dicts
from nncov.models.wrappers import unwrap
from nncov.results import Assumption

MAX_HEAD_SIZE = 1_000_000

_TOP_LEVEL = "."
# A file is compared with the model under this many paths at most: those with the most keys in common.
_MAX_CANDIDATES = 32
_COUNTER_KEY = re.compile(r"(^|\.)(num_batches_tracked|n_averaged|total_ops|total_params|position_ids)$")
_LOSS_KEY = re.compile(r"[^.]*(loss|criteri|metric|class_weight|pos_weight)", re.IGNORECASE)
_AVERAGED_PATH = re.compile(r"(^|[._])(ema|swa|averaged?|shadow)([._]|$)", re.IGNORECASE)
# torchvision's published DenseNet files have "norm.1" where the model has "norm1".
_OLD_DENSENET_KEY = re.compile(r"(denselayer\d+\.(?:norm|relu|conv))\.([12]\.)")


@dataclass(frozen=True, eq=False)
class WeightsFile:
    """Holds the state dicts of a file, or those parts of them that the user chose."""

    path: Path
    state_dicts: dict[str, StateDict]
    """Each state dict, under the dotted keys that lead to it."""
    chosen_path: str | None = None

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        """Every tensor, under its whole dotted path."""
        return {
            _join(location, key): value
            for location, state_dict in self.state_dicts.items()
            for key, value in state_dict.items()
            if isinstance(value, Tensor)
        }


@dataclass(frozen=True, eq=False)
class _WeightSet:
    """Holds the entries under one path of a file, which may be the model's weights."""

    path: str
    weights: StateDict
    """The entries that the model has too, under the model's keys."""
    unexpected: list[str]
    """The keys of the other tensors under the path."""
    neighbours: list[str]
    """The whole paths of the tensors in the same state dict that are not under the path."""


def split_weights_name(source: PathLike) -> tuple[Path, str | None]:
    """Split `FILE:PATH` into the file and the dotted path, which is None if `source` is only a file's name."""
    file_name, _, chosen_path = os.fspath(source).rpartition(":")
    if os.path.exists(source) or not os.path.isfile(file_name):  # noqa: PTH110, PTH113  # These never raise.
        return Path(source), None
    return Path(file_name), chosen_path


def read_weights(source: PathLike) -> WeightsFile:
    """Read a safetensors file or a torch checkpoint. `FILE:PATH` keeps only what is under that dotted path."""
    file, chosen_path = split_weights_name(source)
    state_dicts = read_state_dicts(file)
    if chosen_path is None:
        return WeightsFile(file, state_dicts)
    chosen_path = chosen_path.strip(_TOP_LEVEL)
    chosen = {
        location: {key: value for key, value in state_dict.items() if _is_under(_join(location, key), chosen_path)}
        for location, state_dict in state_dicts.items()
    }
    weights = WeightsFile(file, chosen, chosen_path)
    if not weights.tensors:
        names = [location or format_list(state_dict, 2) for location, state_dict in state_dicts.items()]
        raise NncovError(
            f"{file} has no weights under '{chosen_path}'. It has {format_list(names)}. Check {option('weights')}."
        )
    return weights


def write_weights(module: nn.Module, path: PathLike) -> None:
    """Write a module's state dict as a safetensors file."""
    # These are copies, because safetensors refuses tied weights.
    state = {key: value.detach().cpu().contiguous().clone() for key, value in unwrap(module).state_dict().items()}
    write_bytes(path, save(state, metadata={"nncov": "weights"}))


def download_error(name: str, error: Exception) -> NncovError:
    """Return the error for a model whose pretrained weights could not be fetched."""
    return NncovError(
        f"Could not get the pretrained weights of {name}: {describe_error(error)}. "
        f"Check the name and the network, or give a local file with {option('weights')}."
    )


def find_weight(weights: WeightsFile, layer: str) -> Tensor | None:
    """Return a layer's weight tensor, whatever prefix the keys have."""
    ending = f".{layer}.weight"
    keys = [key for key in weights.tensors if f".{_normalise_key(key)}".endswith(ending)]
    return weights.tensors[min(keys, key=len)] if keys else None


def head_size(weights: WeightsFile, layer: str) -> int | None:
    """Return the number of classes that the weights of this output layer are for."""
    weight = find_weight(weights, layer)
    if weight is None or not weight.ndim:
        return None
    # A model is built to this size, which a tensor can claim without holding a single value.
    if len(weight) > MAX_HEAD_SIZE:
        raise NncovError(
            f"The weights of {layer} are for {len(weight):,} classes, over the limit of {MAX_HEAD_SIZE:,}. "
            f"Check {option('weights')}, or build the model in a factory."
        )
    return len(weight)


def load_weights(module: nn.Module, file: WeightsFile) -> tuple[list[ResultWarning], list[Assumption]]:
    """Load the one set of weights in a file that fits the module exactly, and say what was left out."""
    module = unwrap(module)
    state = module.state_dict()
    candidates = _list_candidates(file, state)
    complete = [candidate for candidate in candidates if not _describe_mismatches(state, candidate, [])]
    copy_paths = [candidate.path for candidate in complete]
    fitting = [candidate for candidate in complete if not _list_unexpected(candidate, copy_paths)]
    if not fitting:
        nearest = (complete or candidates)[0]
        mismatches = _describe_mismatches(state, nearest, _list_unexpected(nearest, copy_paths))
        raise NncovError(
            f"{file.path} does not fit this model: {'; '.join(mismatches)}. "
            f"Check that {option('model')} is the right architecture."
        )
    chosen = _choose_candidate(file, fitting)
    # The model's own dict carries the version marks that quantised layers need to load.
    state.update(chosen.weights)
    try:
        module.load_state_dict(state)
    except RuntimeError as error:
        raise NncovError(
            f"{file.path} does not fit this model: {describe_error(error)}. Check {option('model')}."
        ) from error
    return _describe_unused(file, chosen, copy_paths)


def _list_candidates(file: WeightsFile, state: StateDict) -> list[_WeightSet]:
    """Return the paths of a file under which keys match the model's, those with the most matches first."""
    model_keys = {_normalise_key(key): key for key in state} | {key: key for key in state}

    def find_model_key(key: str) -> str | None:
        return model_keys.get(key) or model_keys.get(_normalise_key(key))

    matches: Counter[tuple[str, str]] = Counter()
    for location, state_dict in file.state_dicts.items():
        for key in state_dict:
            for start in (0, *(dot.end() for dot in re.finditer(r"\.", key))):
                if find_model_key(key[start:]):
                    matches[location, key[:start]] += 1
    if not matches:  # The largest state dict then shows the user what the file has instead.
        matches[max(file.state_dicts, key=lambda location: len(file.state_dicts[location])), ""] = 0

    candidates = []
    for (location, prefix), _ in matches.most_common(_MAX_CANDIDATES):
        candidate = _WeightSet(_join(location, prefix.removesuffix(".")), {}, [], [])
        for key, value in file.state_dicts[location].items():
            model_key = find_model_key(key.removeprefix(prefix))
            if key.startswith(prefix) and model_key:
                candidate.weights[model_key] = value
            elif not isinstance(value, Tensor) or _COUNTER_KEY.search(key):
                continue
            elif key.startswith(prefix):
                candidate.unexpected.append(key.removeprefix(prefix))
            else:
                candidate.neighbours.append(_join(location, key))
        candidates.append(candidate)
    return candidates


def _list_unexpected(candidate: _WeightSet, copy_paths: list[str]) -> list[str]:
    """Return the keys that the model lacks, apart from those of a loss or of a further copy of the model."""
    inner_copies = [path for path in copy_paths if not _is_under(candidate.path, path)]
    return [
        key
        for key in candidate.unexpected
        if not _LOSS_KEY.match(key) and not any(_is_under(_join(candidate.path, key), path) for path in inner_copies)
    ]


def _describe_mismatches(state: StateDict, candidate: _WeightSet, unexpected: list[str]) -> list[str]:
    """Return a phrase for each way in which a candidate differs from a module's `state`."""
    # safetensors stores a tied weight under one of its names only.
    covered = {_storage_identity(state[key]) for key in candidate.weights}
    missing = [key for key in state if _storage_identity(state[key]) not in covered]
    problems = {
        "missing": [key for key in missing if not key.endswith("num_batches_tracked")],
        "not in the model": unexpected,
        "of another shape": [
            f"{key} is {tuple(value.shape)}, the model's {tuple(state[key].shape)}"
            for key, value in candidate.weights.items()
            if _has_shape(state[key]) and _has_shape(value) and value.shape != state[key].shape
        ],
    }
    return [f"{len(keys)} {problem} ({format_list(keys, 2)})" for problem, keys in problems.items() if keys]


def _choose_candidate(file: WeightsFile, fitting: list[_WeightSet]) -> _WeightSet:
    """Return the candidate that the user named, or else the only one. Copies with equal values count as one."""
    for candidate in fitting:
        if candidate.path == file.chosen_path:
            return candidate
    if all(_have_equal_values(fitting[0].weights, other.weights) for other in fitting[1:]):
        return fitting[0]
    choices = [option("weights", f"{file.path}:{candidate.path or _TOP_LEVEL}") for candidate in fitting]
    raise NncovError(
        f"{file.path} holds {len(fitting)} different sets of weights that fit this model. "
        f"Choose one: {format_list(choices)}."
    )


def _describe_unused(
    file: WeightsFile, chosen: _WeightSet, copy_paths: list[str]
) -> tuple[list[ResultWarning], list[Assumption]]:
    """Warn of tensors that were not loaded and may matter, and list those that were taken for a part of the loss."""
    other_paths = [path for path in copy_paths if not _is_under(chosen.path, path)]
    unused = [*chosen.neighbours, *(_join(chosen.path, key) for key in chosen.unexpected)]
    # An average may be stored in a form that cannot be loaded, such as a list of the parameters alone.
    averages = [location for location in file.state_dicts if _AVERAGED_PATH.search(location)]
    unused += [location for location in averages if not any(_is_under(path, location) for path in copy_paths)]
    unused = [key for key in unused if not any(_is_under(key, path) for path in other_paths)]
    if not unused or chosen.path == file.chosen_path:
        return [], []
    message = f"{format_list(unused, 3)} in {file.path} did not match the model, and went unused."
    assumptions = [Assumption("weights", message, "weights")]
    if all(_LOSS_KEY.search(key) for key in unused):
        return [], assumptions
    confirmation = option("weights", f"{file.path}:{chosen.path or _TOP_LEVEL}")
    return [ResultWarning("weights-unused", f"{message} If that is right, pass {confirmation}.")], assumptions


def _normalise_key(key: str) -> str:
    """Remove from a key what wrappers around a part of the model, and old versions of torchvision, put into it."""
    key = key.replace("_orig_mod.", "").replace(".module.", ".")
    return _OLD_DENSENET_KEY.sub(r"\1\2", key)


def _have_equal_values(first: StateDict, second: StateDict) -> bool:
    keys = [key for key in first if _has_shape(first[key]) and _has_shape(second.get(key))]
    return all(torch.equal(first[key], second[key]) for key in keys if not _COUNTER_KEY.search(key))


def _has_shape(value: Any) -> bool:
    return isinstance(value, Tensor) and not nn.parameter.is_lazy(value)


def _storage_identity(value: Any) -> object:
    """Return something that is equal for tied weights."""
    if _has_shape(value) and value.numel():
        return value.data_ptr(), value.shape
    return id(value)


def _is_under(path: str, parent: str) -> bool:
    return not parent or f"{path}.".startswith(f"{parent}.")


def _join(parent: str, key: str) -> str:
    return ".".join(part for part in (parent, key) if part)
