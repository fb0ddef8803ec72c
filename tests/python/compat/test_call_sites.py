"""The originals' calls and parameters, from call_sites.txt, bind to the drop-ins' signatures."""

import importlib
import inspect
from pathlib import Path

import pytest

TABLE = Path(__file__).with_name("call_sites.txt").read_text().splitlines()
FACTS = [line.split() for line in TABLE if not line.startswith("#")]


def each(kind):
    facts = [(name, module, words) for first, name, module, *words in FACTS if first == kind]
    ids = [f"{module}-{name}" for name, module, _ in facts]
    return pytest.mark.parametrize("name, module, words", facts, ids=ids)


def our_signature(name, module):
    """Without `**kwargs`, which would bind anything."""
    drop_ins = importlib.import_module(f"deltarule.compat.{module.partition('.')[0]}")
    parameters = inspect.signature(getattr(drop_ins, name)).parameters.values()
    return inspect.Signature([one for one in parameters if one.kind != one.VAR_KEYWORD])


@each("call")
def test_every_call_binds(name, module, words):
    keywords = dict.fromkeys(word for word in words if word != "_")
    our_signature(name, module).bind(*[None] * words.count("_"), **keywords)


@each("def")
def test_every_parameter_of_an_original_is_ours_too(name, module, words):
    ours = list(our_signature(name, module).parameters)
    if module.startswith("vllm.models.") and not name.endswith("packed_decode"):
        assert set(words) <= set(ours)  # a model's own copy, whose order differs from the others'
    else:
        assert ours[: len(words)] == words
