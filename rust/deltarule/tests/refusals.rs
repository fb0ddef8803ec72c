//! Safe code cannot make a call reach outside its slices, or onto the wrong device.

use std::ptr::null_mut;

use deltarule::{Call, Context, ErrorKind, Gradients, Slice, Tensor, TensorMut};

const SHAPE: [usize; 4] = [1, 2, 1, 4];
const ONES: &[f32] = &[1.0; 8];

/// The message of a call with this `v`.
fn refusal(v: Tensor, context: &Context) -> String {
    let rows = Tensor::new(ONES, SHAPE);
    let mut out = [7.0_f32; 8];
    let result = Call::new(rows, rows, v).out(TensorMut::new(&mut out, SHAPE)).forward(context);
    assert_eq!(out, [7.0; 8]);
    result.unwrap_err().to_string()
}

#[test]
fn a_view_must_fit_its_slice() {
    let cpu = Context::cpu();
    assert_eq!(
        refusal(Tensor::new(&ONES[1..], SHAPE), &cpu),
        "v: expected 8 elements for shape [1, 2, 1, 4], got 7"
    );
    assert_eq!(
        refusal(Tensor::new(&[1.0_f32; 9], SHAPE), &cpu),
        "v: expected 8 elements for shape [1, 2, 1, 4], got 9"
    );
    assert_eq!(
        refusal(Tensor::strided(ONES, SHAPE, [0, 5, 0, 1]), &cpu),
        "v: expected at least 9 elements for shape [1, 2, 1, 4], got 8"
    );
    for huge in [1 << 62, 1 << 63, usize::MAX] {
        assert!(refusal(Tensor::strided(ONES, SHAPE, [0, huge, 0, 1]), &cpu).ends_with("got 8"));
        assert!(refusal(Tensor::new(ONES, [huge; 5]), &cpu).ends_with("got 8"));
    }
}

#[test]
fn a_gradient_must_fit_its_slice() {
    let rows = Tensor::new(ONES, SHAPE);
    let mut short = [0.0_f32; 4];
    let mut gradients = Gradients::new(rows).k(TensorMut::new(&mut short, SHAPE));
    let error = Call::new(rows, rows, rows).backward(&mut gradients, &Context::cpu()).unwrap_err();
    assert_eq!(error.to_string(), "gradients.k: expected 8 elements for shape [1, 2, 1, 4], got 4");
}

#[test]
fn memory_must_be_on_the_contexts_device() {
    // SAFETY: neither is used, since the calls are refused.
    let (elsewhere, gpu) =
        unsafe { (Slice::on_gpu(ONES.as_ptr(), 8), Context::cuda(0, null_mut())) };
    assert_eq!(
        refusal(Tensor::new(elsewhere, SHAPE), &Context::cpu()),
        "v: expected a host slice, got GPU memory"
    );
    assert_eq!(refusal(Tensor::new(ONES, SHAPE), &gpu), "q: expected GPU memory, got a host slice");
    let error = gpu.with_workspace((&mut [0_u8; 8]).into()).unwrap_err();
    assert_eq!(error.to_string(), "workspace: expected GPU memory, got a host slice");
}

#[test]
fn the_librarys_refusals_come_through() {
    assert_eq!(
        refusal(Tensor::new(&[1_i32; 8], SHAPE), &Context::cpu()),
        "v: expected type f32, got i32"
    );
    let rows = Tensor::new(ONES, SHAPE);
    let mut out = [0.0_f32; 8];
    let call = Call::new(rows, rows, rows).out(TensorMut::new(&mut out, SHAPE)).norm_epsilon(1e-5);
    let error = call.plan_forward(&Context::cpu()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidValue);
    assert_eq!(error.to_string(), "norm_epsilon: expected it only with norm_gate, got it without");
    assert!(deltarule::watch_faults(1000).is_err() && !deltarule::gpu_is_usable(1000));
}
