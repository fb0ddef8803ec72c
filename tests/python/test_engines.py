"""The plugins' translation of the engines' steps, and their switch. No engine is installed here.

tests/engines runs the same code in the engines themselves.
"""

import importlib.metadata
import logging
import subprocess
import sys
from itertools import accumulate
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import conv1d, rms_norm, silu

import deltarule
import deltarule_switch
from deltarule.engines import _sglang_step, _support, _tokens, _vllm_step
from deltarule.engines._tokens import Heads
from harness import poison, relative_error

HEADS = Heads(2, 4, 128, 128)
KEYS, VALUES = 256, 512
CHANNELS = 2 * KEYS + VALUES
SLOTS = 16
BOUND = 1e-2  # of bfloat16 inputs and outputs


class Layer:
    """Weights and pools as an engine holds them, and the float64 result for any run of tokens."""

    def __init__(self, device, drafts=0):
        self.device = device
        self.weights = {
            "conv_weight": 0.5 * torch.randn(CHANNELS, 4).bfloat16(),
            "a_log": torch.randn(HEADS.value),
            "dt_bias": torch.randn(HEADS.value) - 5,
            "norm_weight": 1 + torch.rand(HEADS.value_dim),
        }
        self.conv_state = poison(SLOTS, 3 + drafts, CHANNELS, dtype=torch.bfloat16).to(device).mT
        self.pool = poison(SLOTS, HEADS.value, 128, 128).to(device)
        self.activations = {"gate_activation": "softplus", "beta_activation": "sigmoid"}

    def indices(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def offsets(self, pieces):
        return self.indices(list(accumulate(map(len, pieces), initial=0)))

    def run(self, run_step, step, pieces, padding=0):
        """The outputs of each piece of a sequence."""
        rows = torch.cat([*pieces, new_rows(padding)]).to(self.device)
        out = poison(len(rows), HEADS.value, 128, dtype=torch.bfloat16).to(self.device)
        qkvz, beta, g = rows.split([CHANNELS + VALUES, HEADS.value, HEADS.value], 1)
        tokens = _tokens.qwen_tokens(HEADS, qkvz, beta, g, out)
        weights = {name: weight.to(self.device) for name, weight in self.weights.items()}
        run_step(*step, tokens, self.conv_state, self.pool, **weights, **self.activations)
        return out[: len(rows) - padding].split([len(piece) for piece in pieces])

    def check(self, out, *pieces):
        """`out` belongs to the last of the pieces of one sequence."""
        weights = {name: weight.double() for name, weight in self.weights.items()}
        qkv, z, beta, g = torch.cat(pieces).double().split([CHANNELS, VALUES, 4, 4], 1)
        taps = weights.pop("conv_weight")[:, None]
        qkv = silu(conv1d(qkv.T, taps, padding=3, groups=CHANNELS)[:, :-3].T)
        q, k, v = (x.reshape(1, len(z), -1, 128) for x in qkv.split([KEYS, KEYS, VALUES], 1))
        norm_weight = weights.pop("norm_weight")
        expected, _ = deltarule.gated_delta_rule(
            *(q, k, v, g[None], beta[None]),
            **(weights | self.activations | {"l2_norm": True, "algorithm": "reference"}),
        )
        expected = rms_norm(expected[0], [128], norm_weight, 1e-6) * silu(z.view(len(z), -1, 128))
        assert relative_error(out, expected[-len(pieces[-1]) :]) < BOUND


def new_rows(count):
    return torch.randn(count, CHANNELS + VALUES + 2 * HEADS.value).bfloat16()


def vllm_step(layer, *sequences, padding=0):
    """Each is a dict of `rows` and `slots`, with `accepted` for drafts and `resumes` for others."""
    drafts = [entry for entry in sequences if "accepted" in entry]
    others = [entry for entry in sequences if "accepted" not in entry]
    owners = torch.tensor(["accepted" in entry for entry in sequences for _ in entry["rows"]])
    only_decodes = not drafts and all(len(e["rows"]) == 1 and e["resumes"] for e in others)
    saves = [entry.get("checkpoint", (0, 0)) for entry in others] + [(0, 0)]
    positions, checkpoint_slots = layer.indices(saves).T
    step = SimpleNamespace(
        num_actual_tokens=len(owners),
        num_spec_decodes=len(drafts),
        num_spec_decode_tokens=int(owners.sum()),
        num_decodes=len(others) * only_decodes,
        num_prefills=len(others) * (not only_decodes),
        num_prefill_tokens=int((~owners).sum()),
        spec_sequence_masks_cpu=torch.tensor(["accepted" in entry for entry in sequences]),
        spec_token_indx=owners.nonzero()[:, 0].to(layer.device),
        non_spec_token_indx=(~owners).nonzero()[:, 0].to(layer.device),
        spec_query_start_loc=layer.offsets([entry["rows"] for entry in drafts]),
        spec_state_indices_tensor=layer.indices([entry["slots"] for entry in drafts]),
        num_accepted_tokens=layer.indices([entry["accepted"] for entry in drafts]),
        # An empty sequence pads the batch, with a slot that is in use.
        non_spec_query_start_loc=layer.offsets([entry["rows"] for entry in others] + [()]),
        non_spec_state_indices_tensor=layer.indices([entry["slots"] for entry in others] + [1]),
        has_initial_state=layer.indices([entry["resumes"] for entry in others] + [0]).bool(),
        checkpoint=SimpleNamespace(checkpoint_offsets=positions, state_indices=checkpoint_slots),
    )
    pieces = [entry["rows"] for entry in sequences]
    return layer.run(_vllm_step.run_step, [step], pieces, padding)


def prompt(rows, slot, resumes=False, **more):
    return {"rows": rows, "slots": slot, "resumes": resumes, **more}


@pytest.mark.parametrize("drafts", [0, 1, 3])
def test_vllm_prefills_checkpoints_and_decodes(device, drafts):
    layer = Layer(device, drafts)
    short, long, token, tail, last = map(new_rows, (2, 150, 1, 20, 1))
    outs = vllm_step(layer, prompt(short, 1), prompt(long, 2, checkpoint=(128, 3)), padding=5)
    layer.check(outs[0], short)
    layer.check(outs[1], long)
    outs = vllm_step(layer, prompt(token, 1, True), prompt(tail, 3, True))
    layer.check(outs[0], short, token)
    layer.check(outs[1], long[:128], tail)
    outs = vllm_step(layer, prompt(last, 2, True), prompt(token, 0, True), padding=2)
    layer.check(outs[0], long, last)
    assert not outs[1].any()
    assert layer.pool[0].isnan().all() and layer.conv_state[0].isnan().all()


@pytest.mark.parametrize("drafts", [1, 3])
@pytest.mark.parametrize("prompt_at", [None, 1, 2])
def test_vllm_verifies_beside_prompts(device, drafts, prompt_at):
    layer = Layer(device, drafts)
    slots = [list(range(first, first + drafts + 1)) for first in (1, 5)]
    pasts = [new_rows(30), new_rows(2)]
    vllm_step(layer, *(prompt(past, own[0]) for past, own in zip(pasts, slots, strict=True)))
    accepted = [1, 1]
    for lengths, kept in [((drafts + 1, 2), (drafts + 1, 1)), ((2, 1), (2, 1)), ((1, 2), (1, 1))]:
        sequences = [
            {"rows": new_rows(length), "slots": own, "accepted": count}
            for length, own, count in zip(lengths, slots, accepted, strict=True)
        ]
        batch = sequences.copy()
        if prompt_at is not None:
            batch.insert(prompt_at, prompt(new_rows(70), 9))
        outs = list(vllm_step(layer, *batch, padding=3))
        if prompt_at is not None:
            layer.check(outs.pop(prompt_at), batch[prompt_at]["rows"])
        for index, entry in enumerate(sequences):
            layer.check(outs[index], pasts[index], entry["rows"])
            pasts[index] = torch.cat([pasts[index], entry["rows"][: kept[index]]])
        accepted = kept


def sglang_step(layer, pieces, slots, prefixes=None, tracks=(), in_graph=False):
    """Without `prefixes`, a decode. `tracks` has a (position, slot) or None for each piece."""
    offsets, slots = layer.offsets(pieces), layer.indices(slots)
    tracked = layer.indices([track is not None for track in tracks])
    # Entries that are not tracked hold anything.
    positions, targets = layer.indices([track or (-64, 1) for track in tracks]).view(-1, 2).T
    metadata = SimpleNamespace(
        query_start_loc=offsets, mamba_cache_indices=slots, has_mamba_track_mask=any(tracks)
    )
    batch = SimpleNamespace(
        logical_forward_mode=SimpleNamespace(is_decode=lambda: prefixes is None),
        extend_prefix_lens=layer.indices(prefixes or []),
        mamba_track_mask=tracked.bool(),
        mamba_track_aligned_lens=lambda: positions,
        mamba_track_indices=targets.long(),
    )
    backend = SimpleNamespace(forward_metadata=metadata, prefill_graph_metadata=None)
    if in_graph:
        backend.prefill_graph_metadata = SimpleNamespace(
            cu_seqlens=offsets,
            cache_indices=slots,
            has_initial_state=batch.extend_prefix_lens > 0,
            track=any(tracks),
            track_mode=2 * tracked,
            track_conv_start=offsets[: len(positions)] + positions - 3,
            track_dst=targets.long(),
        )
    return layer.run(_sglang_step.run_step, [backend, batch], pieces, padding=3)


@pytest.mark.parametrize("in_graph", [False, True])
def test_sglang_prefills_tracks_and_decodes(device, in_graph):
    layer = Layer(device)
    short, long, whole, tail, token, nothing = map(new_rows, (2, 150, 64, 20, 1, 0))
    pieces, tracks = [short, long, whole, nothing], [None, (128, 4), (64, 5), None]
    outs = sglang_step(layer, pieces, [1, 2, 3, -1], [0, 0, 0, 0], tracks, in_graph)
    for out, piece in zip(outs[:3], pieces, strict=False):
        layer.check(out, piece)
    outs = sglang_step(layer, [tail, tail], [4, 5], [128, 64], in_graph=in_graph)
    layer.check(outs[0], long[:128], tail)
    layer.check(outs[1], whole, tail)
    outs = sglang_step(layer, [token] * 4, [1, 2, 0, 0])
    layer.check(outs[0], short, token)
    layer.check(outs[1], long, token)
    assert not outs[2].any() and not outs[3].any()


@pytest.mark.parametrize("heads", [Heads(2, 4, 8, 16), Heads(1, 3, 16, 8), Heads(3, 3, 8, 8)])
def test_a_grouped_projection_is_taken_apart(heads):
    rows, group = 5, heads.value // heads.qk
    q, k = torch.randn(2, rows, heads.qk, heads.key_dim)
    v, z = torch.randn(2, rows, heads.qk, group * heads.value_dim)
    beta, g = torch.randn(2, rows, heads.qk, group)
    qkvz, ba = torch.cat([q, k, v, z], 2).flatten(1), torch.cat([beta, g], 2).flatten(1)
    out = torch.randn(rows, heads.value, heads.value_dim)
    tokens = _tokens.grouped_tokens(heads, qkvz, _tokens.ungroup_values(heads, qkvz, ba), out)
    for actual, expected in zip(tokens, (q, k, v, g, beta, z, out), strict=True):
        assert torch.equal(actual.flatten(1), expected.flatten(1))


def test_the_summary_counts_layers_and_gives_reasons():
    assert _support.summary("vLLM", [None] * 3) == "deltarule took 3 of 3 delta-rule layers"
    obstacles = [
        _support.layer_obstacle(HEADS, 4, "silu"),
        *[_support.layer_obstacle(HEADS, 5, "silu")] * 2,
        _support.layer_obstacle(HEADS, 4, "relu"),
        _support.layer_obstacle(Heads(1, 1, 128, 1024), 4, "swish"),
        _support.device_obstacle("cpu"),
    ]
    assert _support.summary("vLLM", obstacles).split("; ") == [
        "deltarule took 1 of 6 delta-rule layers",
        "vLLM keeps 2 because the convolution has width 5",
        "vLLM keeps 1 because the convolution's activation is relu",
        "vLLM keeps 1 because a head has more than 512 channels",
        "vLLM keeps 1 because the device is not an NVIDIA GPU",
    ]


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize(
    "setting, version, complaint",
    [("1", "{}", None), ("1", "{}+cu130", None), ("1", "{}.1", "{}.1"), ("yes", "{}", "'yes'")],
)
def test_the_switch_takes_only_what_it_knows(
    monkeypatch, caplog, engine, setting, version, complaint
):
    known, calls = deltarule_switch.VERSIONS[engine], []
    plugin = SimpleNamespace(register=lambda: calls.append(engine))
    monkeypatch.setitem(sys.modules, f"deltarule.engines.{engine}", plugin)
    monkeypatch.setattr(importlib.metadata, "version", {engine: version.format(known)}.get)
    monkeypatch.setenv("DELTARULE", setting)
    with caplog.at_level(logging.WARNING):
        getattr(deltarule_switch, engine)()
    assert calls == ([] if complaint else [engine])
    assert complaint.format(known) in caplog.text if complaint else not caplog.text


@pytest.mark.parametrize("variables", [{}, {"DELTARULE": "0"}])
def test_without_the_variable_nothing_is_loaded(variables):
    program = (
        "import sys, deltarule_switch as switch; switch.vllm(); switch.sglang();"
        "print(sorted({'deltarule', 'numpy', 'torch'} & sys.modules.keys()))"
    )
    path = {"PYTHONPATH": str(Path(deltarule_switch.__file__).parents[1])}
    done = subprocess.run(
        [sys.executable, "-c", program], env=variables | path, capture_output=True, text=True
    )
    assert (done.stdout, done.stderr) == ("[]\n", "")
