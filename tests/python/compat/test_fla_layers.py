"""`patch` on flash-linear-attention's own layers and models. `make test-fla` installs it.

Its kernels need a GPU. So the comparisons with float64 put PyTorch in place of its convolution and
norm, and only the tests marked `cuda` compare with FLA as it is.
"""

import copy
import functools
import itertools
import pickle
import sys

import pytest
import torch

from deltarule.compat import fla as ours
from deltarule.compat.transformers import explain, patch, unpatch
from fla_models import HIDDEN, LAYERS, in_float64, make_layer, with_long_memory, without_triton
from harness import BF16, BOUND, CUDA, F32, offsets, relative_error

layers = pytest.importorskip("fla.layers", reason="flash-linear-attention 0.6 is not installed")
models = pytest.importorskip("fla.models")

pytestmark = pytest.mark.usefixtures("exact_convolutions")
each_layer = pytest.mark.parametrize("name", LAYERS)
on_gpu = pytest.mark.parametrize("device", [CUDA.as_param("cuda")])
BF16_GAP = 3e-2  # between two bfloat16 layers, each of which rounds a dozen times


def patched(name, device="cpu"):
    layer = without_triton(make_layer(name)).to(device)
    assert patch(layer) == 1
    return layer


def wide_weights(layer):
    return {
        name: x.detach().cpu().double().requires_grad_() for name, x in layer.named_parameters()
    }


def new_cache():
    return sys.modules["fla.models.cache_utils"].Cache()


@each_layer
@pytest.mark.parametrize("lengths", [None, [9, 1, 60]])
def test_outputs_and_gradients(lengths, name, device):
    layer = patched(name, device)
    x, d_out = torch.randn(2, 1 if lengths else 2, 70, HIDDEN)
    keywords = {"cu_seqlens": offsets(lengths).to(device)} if lengths else {}
    out = layer(x.to(device), **keywords)[0]
    out.backward(d_out.to(device))
    weights = wide_weights(layer)
    parts = x.double().split(lengths or 70, dim=1)
    right = torch.cat([in_float64(layer, weights, part) for part in parts], dim=1)
    right.backward(d_out.double())
    assert relative_error(out, right) <= BOUND[F32]
    for key, parameter in layer.named_parameters():
        assert relative_error(parameter.grad, weights[key].grad) <= 2 * BOUND[F32], key


@each_layer
@pytest.mark.usefixtures("no_gradients")
def test_a_padded_prompt_and_its_decode(name, device):
    layer, cache = patched(name, device).eval(), new_cache()
    x, mask = torch.randn(2, 76, HIDDEN), torch.ones(2, 76, dtype=torch.long)
    mask[1, :30] = 0
    outs = [
        layer(x[:, begin:end].to(device), mask[:, :end].to(device), cache, True)[0]
        for begin, end in itertools.pairwise((0, 70, 74, 75, 76))
    ]
    for row, start in enumerate((0, 30)):
        right = in_float64(layer, wide_weights(layer), x[[row], start:].double())
        out = torch.cat(outs, dim=1)[[row], start:]
        assert relative_error(out, right) <= BOUND[F32]
        assert relative_error(out[:, -6:], right[:, -6:]) <= BOUND[F32]


@pytest.mark.parametrize(
    "mark",
    [
        {"position_ids": torch.tensor([[0, 1, 2, 0, 1]])},
        {"seq_idx": torch.tensor([[0, 0, 0, 1, 1]])},
        {"cu_seq_lens_q": torch.tensor([0, 3, 5])},
    ],
    ids=lambda mark: next(iter(mark)),
)
def test_documents_that_the_layer_would_not_see_are_refused(mark):
    layer, x, cu_seqlens = patched("gdn"), torch.randn(1, 5, HIDDEN), torch.tensor([0, 3, 5])
    with pytest.raises(ValueError, match=f"^{next(iter(mark))}: expected cu_seqlens"):
        layer(x, **mark)
    assert torch.equal(
        layer(x, cu_seqlens=cu_seqlens, **mark)[0], layer(x, cu_seqlens=cu_seqlens)[0]
    )


def test_other_keywords():
    layer, x = patched("kda"), torch.randn(1, 5, HIDDEN)
    out = layer(hidden_states=x, position_ids=torch.arange(5)[None], num_items_in_batch=4)[0]
    assert torch.equal(out, layer(x)[0])
    with pytest.raises(ValueError, match=r"^cp_context: expected None"):
        layer(x, cp_context=object())


def test_copies_stay_patched_and_others_stay_plain():
    layer, other, x = patched("gdn"), make_layer("gdn"), torch.randn(1, 5, HIDDEN)
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert explain(twin)[""].way == "recurrence" and torch.equal(twin(x)[0], layer(x)[0])
    assert explain(other)[""].way == "unpatched"
    assert unpatch(layer) == 1 and type(layer) is layers.GatedDeltaNet


def test_a_compiled_layer(fresh_compiler):
    layer, x = patched("product"), torch.randn(1, 5, HIDDEN)
    compiled = torch.compile(layer, backend="eager", fullgraph=True)
    assert torch.equal(compiled(x)[0], layer(x)[0])


def test_an_unknown_layer_leaves_the_model_as_it_was():
    model = torch.nn.Sequential(make_layer("gdn"), layers.MomAttention(HIDDEN, 32, 2))
    with pytest.raises(ValueError, match=r"MomAttention\.forward is not recognised"):
        patch(model)
    assert type(model[0]) is layers.GatedDeltaNet


def test_a_layer_of_another_recurrence_is_not_taken():
    with pytest.raises(ValueError, match="with none"):
        patch(layers.GatedLinearAttention(hidden_size=HIDDEN))


@pytest.mark.parametrize("disguise", [functools.wraps, lambda original: lambda function: function])
def test_a_replaced_operator_is_refused(disguise, monkeypatch):
    original = layers.kda.chunk_kda
    doubled = disguise(original)(lambda **keywords: original(scale=2.0, **keywords))
    monkeypatch.setattr(layers.kda, "chunk_kda", doubled)
    with pytest.raises(ValueError, match=r"^model: .*chunk_kda"):
        patch(make_layer("kda"))


def test_our_own_drop_in_is_taken(monkeypatch):
    monkeypatch.setattr(layers.kda, "chunk_kda", ours.chunk_kda)
    assert patch(make_layer("kda")) == 1


def make_model(family):
    sizes = {"hidden_size": HIDDEN, "num_hidden_layers": 2, "vocab_size": 64, "num_heads": 2}
    sizes |= {} if family == "DeltaNet" else {"head_dim": 32}
    config = getattr(models, f"{family}Config")(**sizes, initializer_range=0.1)
    return with_long_memory(getattr(models, f"{family}ForCausalLM")(config))


@pytest.mark.parametrize("family", ["DeltaNet", "GatedDeltaNet", "GatedDeltaProduct", "KDA"])
def test_every_layer_of_a_model_is_patched(family):
    model = make_model(family)
    assert patch(model) == 2
    assert [route.way for route in explain(model).values()] == ["recurrence"] * 2
    assert unpatch(model) == 2


@on_gpu
@each_layer
def test_against_flas_own_kernels(name, device, fused_calls):
    """Packed training, then a prompt and a decode, each on the other's cache."""
    plain = make_layer(name).to(device, BF16)
    patch(layer := copy.deepcopy(plain))
    x, d_out = torch.randn(2, 1, 150, HIDDEN).to(device, BF16)
    results = []
    for first, second in ((plain, layer), (layer, plain)):
        out = first.train()(x, cu_seqlens=offsets([80, 70]).to(device))[0]
        gradients = torch.autograd.grad(out, list(first.parameters()), d_out)
        with torch.no_grad():
            cache = first.eval()(x[:, :-1], past_key_values=new_cache(), use_cache=True)[2]
            step = second.eval()(x[:, -1:], past_key_values=cache, use_cache=True)[0]
        results.append((out, step, torch.cat([gradient.flatten() for gradient in gradients])))
    assert len(fused_calls) == 3
    for theirs, actual in zip(*results, strict=True):
        assert relative_error(actual, theirs) <= BF16_GAP
    right = in_float64(plain, wide_weights(plain), x[:, :80].cpu().double())
    assert relative_error(results[0][0][:, :80], right) <= BF16_GAP


@on_gpu
def test_a_model_against_flas_own_kernels(device, fused_calls):
    model, tokens = make_model("GatedDeltaNet").to(device), torch.randint(64, (2, 90)).to(device)
    with torch.no_grad(), torch.autocast(device, BF16):
        right = model.eval()(tokens).logits
        patch(model)
        assert relative_error(model(tokens).logits, right) <= BF16_GAP
    assert len(fused_calls) == 2
