//! Every call against a float64 loop, on the CPU and, with the feature `cuda`, on a GPU.

mod support;

use deltarule::{
    burn, log_floats, makepad, Bf16, Call, ErrorKind, Flush, Gradients, LogMode, Result,
    StateLayout,
};
use support::{assert_near, devices, uniform, Device, Sequence, DIM, HEADS, ROW, STATE};

const BOUND: f64 = 1e-5;

#[test]
fn a_prefill_then_decodes() -> Result<()> {
    let data = Sequence::random(103);
    let (expected_out, expected_state) = data.expected();
    for device in devices() {
        let mut state = device.buffer(&data.state);
        let mut kernels = Vec::new();
        for (first, end) in [(0, 100), (100, 101), (101, 102), (102, 103)] {
            let (rows, gates) = ([1, end - first, HEADS, DIM], [1, end - first, HEADS]);
            let [q, k, v] =
                [&data.q, &data.k, &data.v].map(|all| device.buffer(&all[first * ROW..end * ROW]));
            let [g, beta] =
                [&data.g, &data.beta].map(|all| device.buffer(&all[first * HEADS..end * HEADS]));
            let mut out = device.poisoned((end - first) * ROW);
            let call = Call::new(q.view(rows), k.view(rows), v.view(rows))
                .g(g.view(gates))
                .beta(beta.view(gates))
                .state(state.view_mut(STATE))
                .out(out.view_mut(rows));
            kernels.push(device.forward(call)?.kernel);
            assert_near(&out.read(), &expected_out[first * ROW..end * ROW], BOUND);
        }
        assert_near(&state.read(), &expected_state, BOUND);
        assert_ne!(kernels[0], kernels[1]);
    }
    Ok(())
}

#[test]
fn bfloat16() -> Result<()> {
    let narrow = |value: &f32| Bf16((value.to_bits() >> 16) as u16);
    let widen = |value: Bf16| f32::from_bits(u32::from(value.0) << 16);
    let mut data = Sequence::random(100);
    for value in data.q.iter_mut().chain(&mut data.k).chain(&mut data.v) {
        *value = widen(narrow(value));
    }
    for device in devices() {
        let [q, k, v] = [&data.q, &data.k, &data.v]
            .map(|rows| device.buffer(&rows.iter().map(narrow).collect::<Vec<_>>()));
        let [g, beta, state] = [&data.g, &data.beta, &data.state].map(|all| device.buffer(all));
        let mut out = device.buffer(&vec![narrow(&f32::NAN); data.v.len()]);
        let rows = data.rows();
        let call = Call::new(q.view(rows), k.view(rows), v.view(rows))
            .g(g.view(data.gates()))
            .beta(beta.view(data.gates()))
            .initial_state(state.view(STATE))
            .out(out.view_mut(rows));
        device.forward(call)?;
        assert_near(
            &out.read().into_iter().map(widen).collect::<Vec<_>>(),
            &data.expected().0,
            5e-3,
        );
    }
    Ok(())
}

#[test]
fn gradients_match_finite_differences() -> Result<()> {
    let data = Sequence::random(20);
    let weights = uniform(7, data.v.len(), -1.0, 1.0);
    let dot = |one: &[f64], other: &[f32]| -> f64 {
        one.iter().zip(other).map(|(a, &b)| a * f64::from(b)).sum()
    };
    fn fields(data: &mut Sequence) -> [&mut Vec<f32>; 6] {
        [&mut data.q, &mut data.k, &mut data.v, &mut data.g, &mut data.beta, &mut data.state]
    }
    for device in devices() {
        let [q, k, v, g, beta, state] = fields(&mut data.clone()).map(|all| device.buffer(all));
        let mut results = fields(&mut data.clone()).map(|all| device.poisoned(all.len()));
        let [d_q, d_k, d_v, d_g, d_beta, d_state] = &mut results;
        let (d_out, rows, gates) = (device.buffer(&weights), data.rows(), data.gates());
        let mut call = Call::new(q.view(rows), k.view(rows), v.view(rows))
            .g(g.view(gates))
            .beta(beta.view(gates))
            .initial_state(state.view(STATE));
        let mut gradients = Gradients::new(d_out.view(rows))
            .q(d_q.view_mut(rows))
            .k(d_k.view_mut(rows))
            .v(d_v.view_mut(rows))
            .g(d_g.view_mut(gates))
            .beta(d_beta.view_mut(gates))
            .initial_state(d_state.view_mut(STATE));
        let plan = device.run(0, |context| call.plan_backward(&gradients, context))?;
        device.run(plan.workspace_bytes, |context| call.backward(&mut gradients, context))?;

        // A small step along each gradient changes the loss by their product.
        for (index, gradient) in results.iter().map(|result| result.read()).enumerate() {
            let largest = gradient.iter().fold(0.0, |most: f32, value| most.max(value.abs()));
            let [(low, from), (high, to)] = [-1e-3, 1e-3].map(|step| {
                let mut moved = data.clone();
                for (value, slope) in fields(&mut moved)[index].iter_mut().zip(&gradient) {
                    *value += step * slope / largest;
                }
                let point: Vec<f64> =
                    fields(&mut moved)[index].iter().map(|&value| value.into()).collect();
                (dot(&moved.expected().0, &weights), dot(&point, &gradient))
            });
            assert_near(&[(to - from) as f32], &[high - low], 2.0 * BOUND);
        }
    }
    Ok(())
}

#[test]
fn the_layer() -> Result<()> {
    const WIDTH: usize = 4;
    let silu = |value: f64| value / (1.0 + (-value).exp());
    for tokens in [1, 70] {
        let raw = Sequence::random(tokens);
        let weight = uniform(7, 3 * ROW * WIDTH, -0.5, 0.5);
        let history = uniform(8, 3 * ROW * (WIDTH - 1), -0.2, 0.2);
        let (gate, gain) = (uniform(9, tokens * ROW, -2.0, 2.0), uniform(10, DIM, 0.5, 1.5));

        let mut convolved = raw.clone();
        let mut expected_history = Vec::new();
        for (part, rows) in
            [&mut convolved.q, &mut convolved.k, &mut convolved.v].into_iter().enumerate()
        {
            for column in 0..ROW {
                let channel = part * ROW + column;
                let mut line = history[channel * (WIDTH - 1)..][..WIDTH - 1].to_vec();
                line.extend(rows.iter().skip(column).step_by(ROW));
                for (token, window) in line.windows(WIDTH).enumerate() {
                    let taps = window.iter().zip(&weight[channel * WIDTH..]);
                    rows[token * ROW + column] =
                        silu(taps.map(|(&x, &w)| f64::from(x) * f64::from(w)).sum()) as f32;
                }
                expected_history.extend_from_slice(&line[tokens..]);
            }
        }
        let (mut expected, expected_state) = convolved.expected();
        for (row, gates) in expected.chunks_mut(DIM).zip(gate.chunks(DIM)) {
            let size =
                (row.iter().map(|value| value * value).sum::<f64>() / DIM as f64 + 1e-5).sqrt();
            for (column, value) in row.iter_mut().enumerate() {
                *value *= f64::from(gain[column]) * silu(gates[column].into()) / size;
            }
        }

        for device in devices() {
            let [q, k, v, g, beta] =
                [&raw.q, &raw.k, &raw.v, &raw.g, &raw.beta].map(|all| device.buffer(all));
            let [weight, gate, gain] = [&weight, &gate, &gain].map(|all| device.buffer(all));
            let [mut state, mut history] = [&raw.state, &history].map(|all| device.buffer(all));
            let (mut out, rows) = (device.poisoned(raw.v.len()), raw.rows());
            let call = Call::new(q.view(rows), k.view(rows), v.view(rows))
                .conv_weight(weight.view([3 * ROW, WIDTH]))
                .conv_state(history.view_mut([1, 3 * ROW, WIDTH - 1]))
                .g(g.view(raw.gates()))
                .beta(beta.view(raw.gates()))
                .state(state.view_mut(STATE))
                .norm_gate(gate.view(rows))
                .norm_weight(gain.view([DIM]))
                .norm_epsilon(1e-5)
                .out(out.view_mut(rows));
            device.forward(call)?;
            assert_near(&out.read(), &expected, BOUND);
            assert_near(&state.read(), &expected_state, BOUND);
            assert_eq!(history.read(), expected_history);
        }
    }
    Ok(())
}

#[test]
fn a_saving_forward_changes_no_gradient() -> Result<()> {
    let data = Sequence::random(70);
    let (rows, count) = (data.rows(), data.v.len());
    for device in devices() {
        let [q, k, v] = [&data.q, &data.k, &data.v].map(|all| device.buffer(all));
        let [gate, d_out] = [7, 8].map(|seed| device.buffer(&uniform(seed, count, -2.0, 2.0)));
        let [mut out, mut saved, mut expected, mut actual] = [0; 4].map(|_| device.poisoned(count));
        let mut call = Call::new(q.view(rows), k.view(rows), v.view(rows))
            .norm_gate(gate.view(rows))
            .out(out.view_mut(rows));
        let plan =
            device.run(0, |context| call.plan_forward_saving(saved.view_mut([count]), context))?;
        device.run(plan.workspace_bytes, |context| {
            call.forward_saving(saved.view_mut([count]), context)
        })?;
        for mut gradients in [
            Gradients::new(d_out.view(rows)).norm_gate(expected.view_mut(rows)),
            Gradients::new(d_out.view(rows))
                .norm_gate(actual.view_mut(rows))
                .saved(saved.view([count])),
        ] {
            let plan = device.run(0, |context| call.plan_backward(&gradients, context))?;
            device.run(plan.workspace_bytes, |context| call.backward(&mut gradients, context))?;
        }
        assert_eq!(actual.read(), expected.read());
        assert!(out.read().iter().all(|value| value.is_finite()));
    }
    Ok(())
}

#[test]
fn a_flush_applies_the_accepted_drafts() -> Result<()> {
    let data = Sequence::random(4);
    let log_shape = [1, HEADS, log_floats(DIM, DIM, 8).unwrap()];
    assert_eq!(log_floats(DIM, DIM, usize::MAX), None);
    for device in devices() {
        let [q, k, v, g, beta, mut pool] =
            [&data.q, &data.k, &data.v, &data.g, &data.beta, &data.state]
                .map(|all| device.buffer(all));
        let mut log = device.buffer(&vec![0.0_f32; log_shape.iter().product()]);
        let (mut out, rows) = (device.poisoned(data.v.len()), data.rows());
        let call = Call::new(q.view(rows), k.view(rows), v.view(rows))
            .g(g.view(data.gates()))
            .beta(beta.view(data.gates()))
            .logged_state(pool.view_mut(STATE), log.view_mut(log_shape), LogMode::Verify)
            .out(out.view_mut(rows));
        device.forward(call)?;
        assert_near(&out.read(), &data.expected().0, BOUND);

        let accepted = device.buffer(&[3_i32]);
        let mut flush = Flush::new(pool.view_mut(STATE), log.view_mut(log_shape), StateLayout::Kv)
            .accepted(accepted.view([1]));
        device.run(0, |context| flush.run(context))?;
        assert_near(&pool.read(), &Sequence { tokens: 3, ..data.clone() }.expected().1, BOUND);
    }
    Ok(())
}

#[test]
fn a_bad_slot_is_an_error_or_nan() {
    let data = Sequence::random(1);
    for device in devices() {
        let [rows, mut pool, mut out] =
            [&data.q, &data.state, &data.v].map(|all| device.buffer(all));
        let (rows, slots) = (rows.view(data.rows()), device.buffer(&[1_i64]));
        let call = Call::new(rows, rows, rows)
            .state(pool.view_mut(STATE))
            .read_slots(slots.view([1]))
            .out(out.view_mut(data.rows()));
        let result = device.forward(call);
        if device == Device::Cpu {
            let error = result.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidValue);
            assert_eq!(
                error.to_string(),
                "read_slots: expected slots below the pool's 1 in entry 0, got 1"
            );
            assert_eq!(out.read(), data.v);
        } else {
            assert!(result.is_ok() && out.read().iter().all(|value| value.is_nan()));
        }
        assert_eq!(pool.read(), data.state);
    }
}

/// Swaps the two axes before the last, whose size is `inner`, in each `[rows, columns, inner]`.
fn transposed<T: Copy>(values: &[T], rows: usize, columns: usize, inner: usize) -> Vec<T> {
    let source = |index: usize| index % rows * columns + index / rows;
    let block = |all: &[T]| -> Vec<T> {
        (0..rows * columns)
            .flat_map(|index| all[source(index) * inner..][..inner].to_vec())
            .collect()
    };
    values.chunks(rows * columns * inner).flat_map(block).collect()
}

fn per_channel(gates: &[f32]) -> Vec<f32> {
    gates.iter().flat_map(|&gate| [gate; DIM]).collect()
}

#[test]
fn the_burn_call() -> Result<()> {
    let data = Sequence::random(70);
    let (expected_out, expected_state) = data.expected();
    let (dim, heads) = (DIM as u32, HEADS as u32);
    let sizes = burn::Sizes {
        n_batch: 1,
        n_heads_q: heads,
        n_tokens: 70,
        dim_k: dim,
        dim_v: dim,
        hv: heads,
    };
    for device in devices() {
        let buffers = [&data.q, &data.k, &data.v, &per_channel(&data.g), &per_channel(&data.beta)]
            .map(|rows| device.buffer(&transposed(rows, data.tokens, HEADS, DIM)));
        let [q, k, v, g, b] = buffers.each_ref().map(|buffer| buffer.slice());
        let (mut out, mut state) = (device.poisoned(data.v.len()), device.buffer(&data.state));
        let inputs = burn::Inputs { q, k, v, g, b, w: b };
        device.run(0, |context| {
            burn::fused_recurrent(context, inputs, out.slice_mut(), state.slice_mut(), 0.125, sizes)
        })?;
        assert_near(&out.read(), &transposed(&expected_out, data.tokens, HEADS, DIM), BOUND);
        assert_near(&state.read(), &expected_state, BOUND);
    }
    Ok(())
}

#[test]
fn the_makepad_call() -> Result<()> {
    let data = Sequence::random(70);
    let (expected_out, expected_state) = data.expected();
    let (sv, h) = (DIM as u32, HEADS as u32);
    let (sq, sb) = ([sv, h * sv, 0], [1, h, 0]);
    for (device, kda) in devices().into_iter().flat_map(|device| [(device, false), (device, true)])
    {
        let sizes = makepad::Sizes {
            sv,
            h,
            n_tokens: 70,
            n_seqs: 1,
            sq,
            sv_strides: sq,
            sb,
            neqk1: h,
            rq3: 1,
            kda,
        };
        let g = if kda { per_channel(&data.g) } else { data.g.clone() };
        let state = transposed(&data.state, DIM, DIM, 1);
        let buffers =
            [&data.q, &data.k, &data.v, &g, &data.beta, &state].map(|all| device.buffer(all));
        let [q, k, v, g, beta, state] = buffers.each_ref().map(|buffer| buffer.slice());
        let mut dst = device.poisoned(data.v.len() + data.state.len());
        let inputs = makepad::Inputs { q, k, v, g, beta, state };
        let mut run = |sizes| {
            device
                .run(0, |context| makepad::gated_delta_net(context, inputs, dst.slice_mut(), sizes))
        };
        let error = run(makepad::Sizes { sb: [1, h + 1, 0], ..sizes }).unwrap_err();
        assert!(error.to_string().starts_with("g: expected at least"), "{error}");
        run(sizes)?;
        let dst = dst.read();
        let (out, state) = dst.split_at(data.v.len());
        assert_near(out, &expected_out, BOUND);
        assert_near(state, &transposed(&expected_state, DIM, DIM, 1), BOUND);
    }
    Ok(())
}
