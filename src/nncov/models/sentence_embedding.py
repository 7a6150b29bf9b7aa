"""Runs the models of sentence-transformers up to the embedding that their `encode` returns.

A model from the hub needs only transformers: its pooling, dense and normalising steps are read from its own files.
"""

import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from nncov.data.records import Records
from nncov.errors import ResultWarning, format_list
from nncov.models.encoders import Encoder, require_text
from nncov.models.model import Model

# The key of each kind of pooling in older configurations, in the order in which the library concatenates them.
_POOLING_KEYS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_ACTIVATIONS = {"Tanh": nn.Tanh, "Identity": nn.Identity, "ReLU": nn.ReLU, "GELU": nn.GELU, "Sigmoid": nn.Sigmoid}


class _UnknownStep(Exception):
    """The model has a step that only sentence-transformers itself can run."""


class SentenceEmbedder(nn.Module):
    """Pools the last hidden states of a transformers model, and passes them through any further steps."""

    def __init__(self, model: Any, pooling: list[str], steps: list[Callable[[Tensor], Tensor]]) -> None:
        super().__init__()
        # The parts keep their names, because the model itself is not registered as one.
        vars(self)["_model"] = model
        self._modules.update(model._modules)
        self._parameters.update(model._parameters)
        self._buffers.update(model._buffers)
        self._modules.update({f"dense{i}": step for i, step in enumerate(steps) if isinstance(step, nn.Module)})
        self.config = model.config
        self._pooling = pooling
        self._steps = steps

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None, **others: Tensor) -> dict[str, Tensor]:
        mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        states = vars(self)["_model"](input_ids=input_ids, attention_mask=mask, **others)[0]
        embedding = torch.cat([pool(states, mask, mode) for mode in self._pooling], dim=1)
        for step in self._steps:
            embedding = step(embedding)
        return {"sentence_embedding": embedding}


class SentenceTransformerEncoder(Encoder):
    """Tokenizes texts as a `SentenceTransformer` object does."""

    takes_text = True

    def __init__(self, model: Any) -> None:
        self._model = model
        self.max_length = getattr(model, "max_seq_length", None)

    def __call__(self, records: Records) -> Any:
        require_text(records)
        tokenize = getattr(self._model, "preprocess", None) or self._model.tokenize
        return dict(tokenize(self._texts(records)))

    def lengths(self, records: Records) -> list[int]:
        tokenizer = getattr(self._model, "tokenizer", None)
        if not callable(tokenizer):
            return super().lengths(records)
        return [len(ids) for ids in tokenizer(self._texts(records), verbose=False)["input_ids"]]

    def _texts(self, records: Records) -> list[str]:
        prompt = (getattr(self._model, "prompts", None) or {}).get(getattr(self._model, "default_prompt_name", None))
        return [(prompt or "") + " ".join(row) for row in records.rows]


def pool(states: Tensor, mask: Tensor, mode: str) -> Tensor:
    """Reduce (inputs, tokens, features) over the tokens that `mask` marks."""
    rows = torch.arange(len(states), device=states.device)
    weights = mask[..., None].to(states.dtype)
    if mode == "cls":
        return states[rows, mask.argmax(1)]
    if mode == "lasttoken":
        return states[rows, mask.cumsum(1).argmax(1)]
    if mode == "max":
        return states.masked_fill(weights == 0, -torch.inf).amax(1)
    if mode == "weightedmean":
        weights = weights * weights.cumsum(1)
    total = weights.sum(1).clamp(min=1e-9)
    return (states * weights).sum(1) / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


def is_sentence_transformer(value: object) -> bool:
    """Return whether a value is a `SentenceTransformer`, without importing its library."""
    return any(
        base.__name__ == "SentenceTransformer" and base.__module__.startswith("sentence_transformers")
        for base in type(value).__mro__
    )


def load_sentence_transformer(module: Any, name: str) -> Model:
    """Return a `SentenceTransformer` object with its own tokenizer."""
    return Model(module, name, task="other", encoder=SentenceTransformerEncoder(module))


def add_sentence_pooling(model: Model, name: str) -> Model:
    """Add the steps that sentence-transformers saved beside a model without a head, if it saved any."""
    module: Any = model.module
    listed_steps = _read_json(name, "modules.json") if getattr(module, "base_model", None) is module else None
    if not listed_steps:
        return model
    try:
        embedder = _build_embedder(module, name, listed_steps)
    except _UnknownStep as step:
        message = (
            f"{model.name} is run without its sentence-transformers steps, because nncov cannot run {step}. "
            "To test its embedding, pass the SentenceTransformer object as the model."
        )
        return replace(model, warnings=(*model.warnings, ResultWarning("processor-not-run", message)))
    limit = (_read_json(name, "sentence_bert_config.json") or {}).get("max_seq_length")
    if limit and model.encoder.max_length:
        model.encoder.max_length = min(int(limit), model.encoder.max_length)
    return replace(model, module=embedder)


def _build_embedder(module: Any, name: str, listed_steps: list[dict[str, str]]) -> SentenceEmbedder:
    kinds = [step["type"].rpartition(".")[2] for step in listed_steps]
    if kinds[:2] != ["Transformer", "Pooling"] or not set(kinds[2:]) <= {"Dense", "Normalize"}:
        raise _UnknownStep(format_list(kinds))
    settings = _read_json(name, "config_sentence_transformers.json") or {}
    if (settings.get("prompts") or {}).get(settings.get("default_prompt_name")):
        raise _UnknownStep("its default prompt")
    config = _read_json(name, f"{listed_steps[1]['path']}/config.json") or {}
    stated = config.get("pooling_mode") or [mode for mode, key in _POOLING_KEYS.items() if config.get(key)]
    pooling = [stated] if isinstance(stated, str) else list(stated)
    if not pooling or not set(pooling) <= set(_POOLING_KEYS):
        raise _UnknownStep("its pooling")
    steps: list[Callable[[Tensor], Tensor]] = [
        _load_dense(name, step["path"]) if kind == "Dense" else nn.functional.normalize
        for kind, step in zip(kinds[2:], listed_steps[2:], strict=True)
    ]
    return SentenceEmbedder(module, pooling, steps).eval()


def _load_dense(name: str, folder: str) -> nn.Module:
    config = _read_json(name, f"{folder}/config.json") or {}
    activation = _ACTIVATIONS.get(config.get("activation_function", "").rpartition(".")[2])
    weights = _find_file(name, f"{folder}/model.safetensors")
    if activation is None or weights is None or config.get("use_residual"):
        raise _UnknownStep(folder)
    linear = nn.Linear(config["in_features"], config["out_features"], config.get("bias", True))
    linear.load_state_dict({key.removeprefix("linear."): value for key, value in load_file(weights).items()})
    return nn.Sequential(linear, activation())


def _read_json(name: str, file: str) -> Any:
    path = _find_file(name, file)
    return None if path is None else json.loads(Path(path).read_bytes())


def _find_file(name: str, file: str) -> str | None:
    """Return the path of a file of a hub model or of a folder, or None if it has no such file."""
    from transformers.utils.hub import cached_file

    try:
        path: str | None = cached_file(name, file)
    except OSError:
        return None
    return path
