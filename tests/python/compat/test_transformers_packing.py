"""Each packed document gives what it gives alone in the plain model."""

import pytest
import torch

from harness import offsets, relative_error
from tiny_models import (
    LINEAR_LAYERS,
    PLE,
    as_keyword,
    assert_same_gradients,
    cache_keyword,
    families,
    gdn_and_kda,
    linear_layers,
    plain_and_patched,
    random_tokens,
    transformers_since,
)

pytestmark = pytest.mark.usefixtures("exact_convolutions")

LENGTHS = [67, 1, 2, 20]
MARKS = ["cu_seq_lens_q", "seq_idx", "position_ids"]
# One model that keeps the documents in their row, and one that gives each a row of its own.
both_layouts = pytest.mark.parametrize("family", ["Qwen3_5ForCausalLM", "Qwen4ExpForCausalLM"])


def marks(names, device="cpu", lengths=LENGTHS, rows=1):
    documents = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    values = {
        "cu_seq_lens_q": offsets(lengths),
        "seq_idx": documents.int().view(rows, -1),
        "position_ids": torch.cat([torch.arange(length) for length in lengths]).view(rows, -1),
    }
    return {name: values[name].to(device) for name in names}


def alone(model, tokens, lengths=LENGTHS):
    documents = tokens.view(1, -1).split(lengths, dim=1)
    logits = [model(document, use_cache=False).logits for document in documents]
    return torch.cat(logits, dim=1).view(*tokens.shape, -1)


@families
@torch.no_grad()
def test_without_gradients(family, device, fused_calls):
    plain, patched = plain_and_patched(family, device)
    tokens = random_tokens(1, 90, device=device)
    expected = alone(plain, tokens)
    for names in (*([name] for name in MARKS), MARKS):
        assert relative_error(patched(tokens, **marks(names, device)).logits, expected) < 1e-4, (
            names
        )
    assert fused_calls == [True] * 4 * LINEAR_LAYERS


@families
@pytest.mark.usefixtures("trains_fused")
def test_with_gradients(family, device):
    plain, patched = (model.train() for model in plain_and_patched(family, device))
    patched.gradient_checkpointing_enable()
    tokens, d_logits = random_tokens(1, 90, device=device), torch.randn(1, 90, 97, device=device)
    expected = alone(plain, tokens)
    expected.backward(d_logits)
    for name in MARKS:
        patched.zero_grad()
        actual = patched(tokens, **marks([name], device)).logits
        assert relative_error(actual, expected) < 1e-4, name
        actual.backward(d_logits)
        assert_same_gradients(patched, plain)


@torch.no_grad()
def test_a_sparse_indexer_and_n_grams_stay_within_a_document(device):
    plain, patched = plain_and_patched("Qwen4ExpForCausalLM", device, indexer_budget=8, **PLE)
    tokens, lengths = random_tokens(1, 40, device=device), [19, 21]
    actual = patched(tokens, **marks(["seq_idx"], device, lengths)).logits
    assert relative_error(actual, alone(plain, tokens, lengths)) < 1e-4


@both_layouts
@pytest.mark.parametrize("gradients", [False, True])
def test_several_rows_and_padding(family, gradients, device):
    plain, patched = plain_and_patched(family, device)
    tokens, lengths = random_tokens(2, 20, device=device), [7, 13, 11, 6, 3]
    expected, mask = alone(plain, tokens, lengths), torch.ones_like(tokens)
    mask[1, -3:] = 0
    with torch.set_grad_enabled(gradients):
        for name in MARKS:
            actual = patched(tokens, **marks([name], device, lengths, rows=2)).logits
            assert relative_error(actual, expected) < 1e-4, name
        actual = patched(tokens, mask, **marks(["seq_idx"], device, lengths, rows=2)).logits
    assert relative_error(actual[mask.bool()], expected[mask.bool()]) < 1e-4


@both_layouts
def test_the_loss_from_the_flattening_collator(family, device):
    collator = transformers_since(17).DataCollatorWithFlattening(
        return_flash_attn_kwargs=True, return_seq_idx=True
    )
    plain, patched = (model.train() for model in plain_and_patched(family, device))
    documents = random_tokens(30, device=device).split([19, 11])
    batch = collator([{"input_ids": document.tolist()} for document in documents])
    batch = {name: x.to(device) if torch.is_tensor(x) else x for name, x in batch.items()}
    losses = [
        plain(x[None], labels=x[None], use_cache=False).loss * (len(x) - 1) for x in documents
    ]
    assert relative_error(patched(**batch).loss, sum(losses) / 28) < 1e-5


@pytest.mark.parametrize("family", ["Qwen3_5MoeForCausalLM", "Qwen4ExpForCausalLM"])
@torch.no_grad()
def test_every_output_is_packed_as_the_input_is(family):
    plain, patched = plain_and_patched(family)
    tokens = random_tokens(1, 90)
    options = {"output_hidden_states": True, "output_router_logits": True, "use_cache": False}
    actual = patched(tokens, **marks(["seq_idx"]), **options)
    expected = [plain(document, **options) for document in tokens.split(LENGTHS, dim=1)]
    for name, axis in (("hidden_states", 1), ("router_logits", 0)):
        for packed, *parts in zip(actual[name], *(one[name] for one in expected), strict=True):
            assert relative_error(packed, torch.cat(parts, axis)) < 1e-4


@pytest.mark.parametrize("axes, names", [(4, []), (3, ["cu_seq_lens_q"])])
@torch.no_grad()
def test_multimodal_positions(axes, names):
    plain, patched = plain_and_patched()
    tokens, positions = random_tokens(1, 90), marks(MARKS)["position_ids"].expand(axes, 1, 90)
    actual = patched(tokens, position_ids=positions, **marks(names)).logits
    assert relative_error(actual, alone(plain, tokens)) < 1e-4


@gdn_and_kda
@pytest.mark.parametrize("name", ["cu_seq_lens_q", "seq_idx"])
@pytest.mark.parametrize("gradients", [False, True])
def test_a_layer_on_its_own(family, name, gradients, device):
    plain, patched = (linear_layers(model)[0] for model in plain_and_patched(family, device))
    hidden = torch.randn(1, 90, 64, device=device)
    hidden[0, 68] = torch.nan  # in the third document
    expected = torch.cat([plain(part) for part in hidden.split(LENGTHS, dim=1)], dim=1)
    with torch.set_grad_enabled(gradients):
        assert relative_error(patched(hidden, **marks([name], device)), expected) < 1e-4


@pytest.mark.usefixtures("fresh_compiler")
def test_one_compiled_graph_takes_any_documents(device):
    plain, patched = (model.train() for model in plain_and_patched(device=device))
    compiled = torch.compile(patched, backend="aot_eager", fullgraph=True)
    tokens, d_logits = random_tokens(1, 90, device=device), torch.randn(1, 90, 97, device=device)
    for lengths in (LENGTHS, [90], [40, 50]):
        expected = alone(plain, tokens, lengths)
        actual = compiled(tokens, **marks(["position_ids"], device, lengths)).logits
        assert relative_error(actual, expected) < 1e-4
        torch.autograd.backward([expected, actual], [d_logits] * 2)
        assert_same_gradients(patched, plain)


@torch.no_grad()
def test_one_document_is_not_packed_and_keeps_its_cache():
    plain, patched = plain_and_patched()
    tokens = random_tokens(1, 20)
    result = patched(tokens, **marks(MARKS, lengths=[20]))
    assert result[cache_keyword()].get_seq_length() == 20
    assert relative_error(result.logits, plain(tokens).logits) < 1e-4


@pytest.mark.parametrize(
    "name, options",
    [
        ("cu_seq_lens_q", {"cu_seq_lens_q": torch.tensor([0, 50, 91])}),
        ("cu_seq_lens_q", {"cu_seq_lens_q": torch.tensor([0, 60, 40, 90])}),
        ("cu_seq_lens_q", {"cu_seq_lens_q": torch.tensor([5, 90])}),
        ("cu_seq_lens_q", {"cu_seq_lens_q": torch.tensor([0.0, 90.0])}),
        ("seq_idx", {"seq_idx": torch.zeros(1, 89)}),
        ("seq_idx", marks(["seq_idx"]) | {"cu_seq_lens_q": torch.tensor([0, 45, 90])}),
        ("position_ids", marks(["seq_idx"]) | {"position_ids": torch.arange(90)[None]}),
        ("attention_mask", marks(["seq_idx"]) | {"attention_mask": torch.arange(90)[None] > 3}),
        ("use_cache", marks(["seq_idx"]) | {"use_cache": True}),
        ("use_cache", marks(["position_ids"]) | {"use_cache": True}),
    ],
)
def test_bad_boundaries_are_refused(name, options):
    with pytest.raises(ValueError, match=f"^{name}: "):
        plain_and_patched()[1](random_tokens(1, 90), **options)


def test_a_cache_is_refused_and_left_empty():
    model = plain_and_patched()[1]
    cache = transformers_since(17).DynamicCache(config=model.config)
    with pytest.raises(ValueError, match=r"^use_cache: "):
        model(random_tokens(1, 90), **marks(["seq_idx"]), **as_keyword(cache))
    assert not cache.has_previous_state(0)


@pytest.mark.parametrize(
    "name, value", [("attention_mask", torch.zeros(1, 1, 90, 90)), ("output_attentions", True)]
)
def test_what_cannot_move_to_other_rows_is_refused(name, value):
    model = plain_and_patched("Qwen4ExpForCausalLM")[1]
    with pytest.raises(ValueError, match=f"^{name}: "):
        model(random_tokens(1, 90), **marks(["seq_idx"]), **{name: value})
