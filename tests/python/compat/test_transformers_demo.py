"""`make demo` passes on a right patch, and fails on a wrong one."""

import pytest

from deltarule.compat.transformers import _fused
from examples.demo import qwen3_5 as demo


@pytest.fixture
def arguments(device):
    return ["--device", device, "--prompt-tokens", "70", "--new-tokens", "2", "--repeats", "1"]


def test_the_demo_passes(arguments, capsys):
    demo.main(arguments)
    assert "3 fused" in capsys.readouterr().out


def test_the_demo_fails_if_a_decode_loses_its_state(arguments, monkeypatch):
    call = _fused.gated_delta_rule

    def forgetful(*inputs, initial_state=None, **options):
        return call(*inputs, **options)

    monkeypatch.setattr(_fused, "gated_delta_rule", forgetful)
    with pytest.raises(SystemExit, match="FAILED: the logits of decode differ"):
        demo.main(arguments)
