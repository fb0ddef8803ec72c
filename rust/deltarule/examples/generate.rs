//! A prompt, then one token at a time, on the CPU. It fails unless that equals a single long call.

use deltarule::{BetaActivation, Call, Context, GateActivation, Result, Tensor, TensorMut};

const HEADS: usize = 4;
const DIM: usize = 64;
/// A token's projections: q, k and v, then the two gates.
const ROW: usize = HEADS * (3 * DIM + 2);

/// Runs some tokens of one sequence, and returns their output.
fn run(projections: &[f32], state: &mut [f32]) -> Result<Vec<f32>> {
    let tokens = projections.len() / ROW;
    let shape = [1, tokens, HEADS, DIM];
    let [q, k, v] = [0, 1, 2]
        .map(|part| Tensor::strided(&projections[part * HEADS * DIM..], shape, [0, ROW, DIM, 1]));
    let [g, beta] = [0, 1].map(|part| {
        Tensor::strided(&projections[HEADS * (3 * DIM + part)..], [1, tokens, HEADS], [0, ROW, 1])
    });
    let mut out = vec![0.0; tokens * HEADS * DIM];
    Call::new(q, k, v)
        .l2_norm_qk()
        .g(g)
        .gate_activation(GateActivation::Softplus)
        .beta(beta)
        .beta_activation(BetaActivation::Sigmoid)
        .state(TensorMut::new(state, [1, HEADS, DIM, DIM]))
        .out(TensorMut::new(&mut out, shape))
        .forward(&Context::cpu())?;
    Ok(out)
}

fn main() -> Result<()> {
    let projections: Vec<f32> = (0..108 * ROW).map(|index| (index as f32).powi(2).sin()).collect();
    let (prompt, answer) = projections.split_at(100 * ROW);

    let mut state = vec![0.0; HEADS * DIM * DIM];
    let mut out = run(prompt, &mut state)?;
    for token in answer.chunks(ROW) {
        out.extend(run(token, &mut state)?);
    }

    let at_once = run(&projections, &mut vec![0.0; state.len()])?;
    let gap: f32 = out.iter().zip(&at_once).map(|(one, other)| (one - other).powi(2)).sum();
    let error = (gap / at_once.iter().map(|value| value * value).sum::<f32>()).sqrt();
    println!("a prefill and 8 decodes differ from one call by {error:.1e}");
    assert!(error < 1e-5);
    Ok(())
}
