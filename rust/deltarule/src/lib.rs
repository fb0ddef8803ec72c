//! The gated delta rule on CPUs and NVIDIA GPUs.
//!
//! Describe a [`Call`] with [`Tensor`]s over slices or device memory, and run it in a [`Context`].
//! Arguments have the names, shapes and meanings that they have in `deltarule.h`.

#![warn(missing_docs)]

pub mod burn;
mod call;
mod context;
mod error;
mod gradients;
mod log;
pub mod makepad;
mod operands;
mod options;
mod slice;
mod tensor;

pub use call::{Call, Plan};
pub use context::{gpu_is_usable, watch_faults, Context};
pub use deltarule_sys as sys;
pub use error::{Error, ErrorKind, Result};
pub use gradients::Gradients;
pub use log::{log_floats, Flush};
pub use options::{
    Algorithm, BetaActivation, GateActivation, HeadMapping, LogMode, NormActivation, StateLayout,
};
pub use slice::{Bf16, Element, Slice, SliceMut, F16};
pub use tensor::{Tensor, TensorMut};

#[cfg(doctest)]
#[doc = include_str!("../../../docs/rust.md")]
struct Manual;
