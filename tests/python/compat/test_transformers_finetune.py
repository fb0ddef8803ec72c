"""The fine-tuning example passes on a right patch, and fails if documents leak into each other."""

import pytest

from deltarule.compat.transformers import _fused, _recurrence
from examples.training import finetune


@pytest.fixture
def arguments(device):
    return ["--device", device, "--steps", "16"]


def test_the_curves_agree(arguments, fused_calls, trains_fused):
    assert finetune.main(arguments) == 0
    assert fused_calls == [trains_fused] * 2 * 16  # each layer of the patched model, in each step


def test_the_example_fails_if_the_state_crosses_a_boundary(arguments, monkeypatch, capsys):
    call = _recurrence.gated_delta_rule

    def leaky(*inputs, cu_seqlens, **options):
        return call(*inputs, **options)

    for way in (_fused, _recurrence):
        monkeypatch.setattr(way, "gated_delta_rule", leaky)
    assert finetune.main(arguments) == 1
    gap = capsys.readouterr().out.split()[-1].rstrip(".")
    assert float(gap) > 10 * finetune.CLOSE
