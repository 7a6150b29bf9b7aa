"""The examples in the docstrings run, and every built-in criterion has one."""

import doctest
import importlib
import pkgutil

import pytest
import torch

import nncov
import nncov.criteria
from nncov.criteria import registry

MODULES = [module.name for module in pkgutil.walk_packages(nncov.criteria.__path__, "nncov.criteria.")]


@pytest.mark.parametrize("name", MODULES)
def test_examples_run(name, monkeypatch):
    # An example may register a criterion, which other tests must not see.
    module = importlib.import_module(name)
    monkeypatch.setattr(registry, "_registered", registry.registered_criteria())
    outcome = doctest.testmod(module, extraglobs={"nncov": nncov, "torch": torch, "__name__": "example"})
    assert outcome.failed == 0


def test_every_built_in_criterion_has_an_example():
    for name, criterion in registry.registered_criteria().items():
        if criterion.__module__.startswith("nncov."):
            assert f"(`{name}`)" in criterion.__doc__
            assert ">>>" in criterion.__doc__
