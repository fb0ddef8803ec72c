"""The recurrence in float64 PyTorch, a step at a time. It shares no code with the library."""

import itertools

import torch


def token_loop(
    q,
    k,
    v,
    g=None,
    beta=None,
    w=None,
    *,
    num_householder=1,
    scale=None,
    l2_norm=False,
    initial_state=None,
    cu_seqlens=None,
):
    """Returns the output and the final states [N, HV, K, V], both differentiable."""
    (batch, tokens, _, keys), (heads, values) = q.shape, v.shape[2:]

    def rows(x):
        """[B T, HV, channels or 1]"""
        x = x.double().flatten(0, 1)
        return (x if x.ndim == 3 else x[..., None]).repeat_interleave(heads // x.shape[1], dim=1)

    q, k, v = rows(q), rows(k), rows(v)
    if l2_norm:
        q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    log_decay = torch.zeros_like(q) if g is None else rows(g)
    erase = torch.ones_like(k[..., :1]) if beta is None else rows(beta)
    write = erase if w is None else rows(w)
    offsets = range(0, batch * tokens + 1, tokens) if cu_seqlens is None else cu_seqlens
    outs, states = [q.new_zeros(heads, values)] * len(q), []
    for n, (begin, end) in enumerate(itertools.pairwise(offsets)):
        state = q.new_zeros(heads, keys, values) if initial_state is None else initial_state[n]
        for t in range(begin, end):
            state = log_decay[t, :, :, None].exp() * state
            for s in range(t * num_householder, (t + 1) * num_householder):
                stored = ((erase[s] * k[s])[:, :, None] * state).sum(1)
                state = state + k[s, :, :, None] * (write[s] * v[s] - stored)[:, None]
            outs[t] = (q[t, :, :, None] * state).sum(1) * (keys**-0.5 if scale is None else scale)
        states.append(state.double())
    return torch.stack(outs).unflatten(0, (batch, tokens)), torch.stack(states)
