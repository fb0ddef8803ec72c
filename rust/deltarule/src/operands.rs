//! What makes a C call safe: its views lie within their slices, and on the context's device. The
//! library checks the rest, index data included.

use std::marker::PhantomData;

use crate::{sys, Context, Error, Result, Tensor, TensorMut};

/// Holds the borrows of a call's tensors, and the first reason to refuse it.
#[derive(Debug, Default)]
pub(crate) struct Operands<'a> {
    on_host: Option<&'static str>,
    on_gpu: Option<&'static str>,
    error: Option<Error>,
    borrow: PhantomData<&'a ()>,
}

impl<'a> Operands<'a> {
    pub fn add(&mut self, name: &'static str, tensor: Tensor<'a>) -> sys::deltarule_tensor {
        if tensor.on_gpu { &mut self.on_gpu } else { &mut self.on_host }.get_or_insert(name);
        tensor.checked(name).unwrap_or_else(|error| {
            self.error.get_or_insert(error);
            Default::default()
        })
    }

    pub fn add_mut(&mut self, name: &'static str, tensor: TensorMut<'a>) -> sys::deltarule_tensor {
        self.add(name, tensor.0)
    }

    // A GPU could read a pinned slice, but would do so after its borrow had ended.
    pub fn check(&self, context: &Context) -> Result<()> {
        match (&self.error, context.is_gpu(), self.on_host, self.on_gpu) {
            (Some(error), ..) => Err(error.clone()),
            (_, true, Some(name), _) => Err(Error::invalid(name, "GPU memory", "a host slice")),
            (_, false, _, Some(name)) => Err(Error::invalid(name, "a host slice", "GPU memory")),
            _ => Ok(()),
        }
    }
}

/// Builder methods, each of which sets the tensor of its name in the C struct `self.$part`.
macro_rules! tensors {
    ($part:ident, $prefix:literal: $($(#[$doc:meta])* $name:ident: $kind:ident,)*) => {$(
        $(#[$doc])*
        pub fn $name(mut self, tensor: $kind<'a>) -> Self {
            let name = concat!($prefix, stringify!($name));
            self.$part.$name = $crate::operands::tensors!(@$kind self.operands, name, tensor);
            self
        }
    )*};
    (@Tensor $operands:expr, $name:expr, $tensor:expr) => { $operands.add($name, $tensor) };
    (@TensorMut $operands:expr, $name:expr, $tensor:expr) => { $operands.add_mut($name, $tensor) };
}

pub(crate) use tensors;
