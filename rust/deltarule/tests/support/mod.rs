//! Random data, and the recurrence in float64.

#[cfg(feature = "cuda")]
mod cuda;
mod device;

pub use device::{devices, Device};

pub const HEADS: usize = 2;
pub const DIM: usize = 64;
pub const ROW: usize = HEADS * DIM;
pub const STATE: [usize; 4] = [1, HEADS, DIM, DIM];

pub fn uniform(seed: u64, len: usize, low: f32, high: f32) -> Vec<f32> {
    let mut word = seed.wrapping_mul(0x9E37_79B9_7F4A_7C15);
    let mut next = || {
        word = word.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (word >> 40) as f32 / (1 << 24) as f32
    };
    (0..len).map(|_| low + (high - low) * next()).collect()
}

#[track_caller]
pub fn assert_near(actual: &[f32], expected: &[f64], bound: f64) {
    assert_eq!(actual.len(), expected.len());
    let gap: f64 =
        actual.iter().zip(expected).map(|(&got, wanted)| (f64::from(got) - wanted).powi(2)).sum();
    let error = (gap / expected.iter().map(|value| value * value).sum::<f64>()).sqrt();
    assert!(error <= bound, "the relative error is {error:e}");
}

/// One sequence of GDN. Rows are `[T, HEADS, DIM]`, gates `[T, HEADS]`, and the state `STATE`.
#[derive(Clone)]
pub struct Sequence {
    pub tokens: usize,
    pub q: Vec<f32>,
    pub k: Vec<f32>,
    pub v: Vec<f32>,
    pub g: Vec<f32>,
    pub beta: Vec<f32>,
    pub state: Vec<f32>,
}

impl Sequence {
    pub fn random(tokens: usize) -> Self {
        Self {
            tokens,
            q: uniform(1, tokens * ROW, -0.2, 0.2),
            k: uniform(2, tokens * ROW, -0.2, 0.2),
            v: uniform(3, tokens * ROW, -1.0, 1.0),
            g: uniform(4, tokens * HEADS, -0.1, 0.0),
            beta: uniform(5, tokens * HEADS, 0.0, 1.0),
            state: uniform(6, ROW * DIM, -1.0, 1.0),
        }
    }

    pub fn rows(&self) -> [usize; 4] {
        [1, self.tokens, HEADS, DIM]
    }

    pub fn gates(&self) -> [usize; 3] {
        [1, self.tokens, HEADS]
    }

    /// The output and the final state.
    pub fn expected(&self) -> (Vec<f64>, Vec<f64>) {
        let mut states: Vec<f64> = self.state.iter().map(|&value| value.into()).collect();
        let mut out = Vec::new();
        for row in 0..self.tokens * HEADS {
            let state = &mut states[row % HEADS * DIM * DIM..][..DIM * DIM];
            let [q, k, v] = [&self.q, &self.k, &self.v].map(|rows| &rows[row * DIM..][..DIM]);
            let decay = f64::from(self.g[row]).exp();
            for (column, &value) in v.iter().enumerate() {
                let read = |state: &[f64], by: &[f32]| -> f64 {
                    (0..DIM).map(|key| state[key * DIM + column] * f64::from(by[key])).sum()
                };
                let update =
                    f64::from(self.beta[row]) * (f64::from(value) - decay * read(state, k));
                for (key, &weight) in k.iter().enumerate() {
                    let cell = &mut state[key * DIM + column];
                    *cell = decay * *cell + f64::from(weight) * update;
                }
                out.push(read(state, q) / (DIM as f64).sqrt());
            }
        }
        (out, states)
    }
}
