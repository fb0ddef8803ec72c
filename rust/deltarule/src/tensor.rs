use std::marker::PhantomData;

use crate::{sys, Element, Error, Result, Slice, SliceMut};

/// A view that a call reads. The call refuses one that does not fit its slice.
#[derive(Clone, Copy, Debug)]
pub struct Tensor<'a> {
    raw: sys::deltarule_tensor,
    len: usize,
    dense: bool,
    pub(crate) on_gpu: bool,
    borrow: PhantomData<&'a ()>,
}

/// A view that a call writes.
#[derive(Debug)]
pub struct TensorMut<'a>(pub(crate) Tensor<'a>);

impl<'a> Tensor<'a> {
    /// All of `elements`, with the last axis contiguous.
    pub fn new<T: Element + 'a, const RANK: usize>(
        elements: impl Into<Slice<'a, T>>,
        shape: [usize; RANK],
    ) -> Self {
        let mut strides = [1_usize; RANK];
        for axis in (1..RANK).rev() {
            strides[axis - 1] = strides[axis].saturating_mul(shape[axis]);
        }
        Self { dense: true, ..Self::strided(elements, shape, strides) }
    }

    /// A view from the start of `elements`. Strides count elements, and 0 broadcasts.
    pub fn strided<T: Element + 'a, const RANK: usize>(
        elements: impl Into<Slice<'a, T>>,
        shape: [usize; RANK],
        strides: [usize; RANK],
    ) -> Self {
        const { assert!(RANK <= sys::DELTARULE_MAX_RANK, "a tensor has at most five axes") };
        let Slice { data, len, on_gpu, .. } = elements.into();
        let mut raw = sys::deltarule_tensor {
            data: data.cast_mut().cast(),
            dtype: T::DTYPE,
            rank: RANK as i32,
            ..Default::default()
        };
        for axis in 0..RANK {
            raw.shape[axis] = shape[axis].try_into().unwrap_or(i64::MAX);
            raw.stride[axis] = strides[axis].try_into().unwrap_or(i64::MAX);
        }
        Self { raw, len, dense: false, on_gpu, borrow: PhantomData }
    }

    /// The C struct, if the view lies within its slice.
    pub(crate) fn checked(&self, name: &str) -> Result<sys::deltarule_tensor> {
        let shape = &self.raw.shape[..self.raw.rank as usize];
        let reach = |(&size, &stride): (&i64, &i64)| (size - 1) as u128 * stride as u128;
        let needed = if shape.contains(&0) {
            0
        } else {
            shape.iter().zip(&self.raw.stride).map(reach).fold(1, u128::saturating_add)
        };
        let len = self.len as u128;
        if len < needed || (self.dense && len > needed) {
            let bound = if self.dense { "" } else { "at least " };
            let expected = format!("{bound}{needed} elements for shape {shape:?}");
            return Err(Error::invalid(name, &expected, len));
        }
        Ok(self.raw)
    }
}

impl<'a> TensorMut<'a> {
    /// All of `elements`, with the last axis contiguous.
    pub fn new<T: Element + 'a, const RANK: usize>(
        elements: impl Into<SliceMut<'a, T>>,
        shape: [usize; RANK],
    ) -> Self {
        Self(Tensor::new(elements.into().0, shape))
    }

    /// A view from the start of `elements`. Strides count elements.
    pub fn strided<T: Element + 'a, const RANK: usize>(
        elements: impl Into<SliceMut<'a, T>>,
        shape: [usize; RANK],
        strides: [usize; RANK],
    ) -> Self {
        Self(Tensor::strided(elements.into().0, shape, strides))
    }
}
