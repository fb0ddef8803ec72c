"""What drafts and layers should give, built from the plain float64 recurrence."""

import torch

from harness import CUDA, TOKEN_INPUTS, Backend, on, reference, select_tokens

# Drafts always run token by token, so only the instruction set varies.
on_each_isa = on([Backend("cpu", isa) for isa in ("baseline", "avx2", "avx512")] + [CUDA])

ACTIVATION_OPTIONS = (
    "l2_norm",
    "gate_activation",
    "beta_activation",
    "a_log",
    "dt_bias",
    "gate_lower_bound",
)


def chain(length):
    return list(range(-1, length - 1))


def path_to(token, parents):
    """The tokens from the root of a tree down to `token`."""
    path = []
    while token >= 0:
        path.insert(0, token)
        token = parents[token] if token > 0 else -1
    return path


def advance(call, batch, rows, state):
    """The outputs [len(rows), HV, V] of some rows of one batch entry, and the state after them."""
    kept = (
        *TOKEN_INPUTS,
        *ACTIVATION_OPTIONS,
        "gate_lower_bound",
        "gate_cap",
        "state_layout",
        "head_mapping",
    )
    plain = {name: call[name] for name in kept if name in call}
    plain = select_tokens(plain, (slice(batch, batch + 1), list(rows)))
    results = reference(plain | {"initial_state": state[None], "output_final_state": True})
    return results["out"][0], results["final_state"][0]


def grow_tree(call, batch, first_row, parents, root):
    """The output of each draft, and the state after each."""
    outputs, states = [], []
    for token, parent in enumerate(parents):
        start = states[parent] if token > 0 and parent >= 0 else root
        output, state = advance(call, batch, [first_row + token], start)
        outputs.append(output[0])
        states.append(state)
    return torch.stack(outputs), states
