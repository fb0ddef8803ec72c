use std::marker::PhantomData;

use crate::sys;

/// The bits of a bfloat16.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct Bf16(pub u16);

/// The bits of an IEEE half.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct F16(pub u16);

/// A type that a tensor can hold.
///
/// # Safety
///
/// The type has the size and alignment that `DTYPE` names, and any bits are a value of it.
pub unsafe trait Element: Copy {
    /// Its code in the C ABI.
    const DTYPE: sys::deltarule_dtype;
}

macro_rules! elements {
    ($($element:ty: $dtype:ident),*) => {$(
        // SAFETY: each is a plain number of that width.
        unsafe impl Element for $element {
            const DTYPE: sys::deltarule_dtype = sys::$dtype;
        }
    )*};
}

elements!(f32: DELTARULE_F32, Bf16: DELTARULE_BF16, F16: DELTARULE_F16, f64: DELTARULE_F64);
elements!(i32: DELTARULE_I32, i64: DELTARULE_I64, u8: DELTARULE_U8);

/// Elements that a call reads, on the host or on a GPU. A `&[T]`, `&Vec<T>` or array converts to it.
#[derive(Clone, Copy, Debug)]
pub struct Slice<'a, T> {
    pub(crate) data: *const T,
    pub(crate) len: usize,
    pub(crate) on_gpu: bool,
    borrow: PhantomData<&'a [T]>,
}

/// Elements that a call writes. A `&mut [T]`, `&mut Vec<T>` or array converts to it.
#[derive(Debug)]
pub struct SliceMut<'a, T>(pub(crate) Slice<'a, T>, PhantomData<&'a mut [T]>);

impl<T> Slice<'_, T> {
    /// `len` elements of device memory.
    ///
    /// # Safety
    ///
    /// A GPU call returns before it has run. The memory stays allocated, and nothing outside the
    /// order of the stream writes it, until every call that was given it has finished.
    pub unsafe fn on_gpu(data: *const T, len: usize) -> Self {
        Self { data, len, on_gpu: true, borrow: PhantomData }
    }
}

impl<T> SliceMut<'_, T> {
    /// `len` elements of device memory.
    ///
    /// # Safety
    ///
    /// As [`Slice::on_gpu`], and nothing outside the order of the stream reads it either.
    pub unsafe fn on_gpu(data: *mut T, len: usize) -> Self {
        Self(Slice::on_gpu(data, len), PhantomData)
    }
}

impl<'a, T, Source: AsRef<[T]> + ?Sized> From<&'a Source> for Slice<'a, T> {
    fn from(source: &'a Source) -> Self {
        let slice = source.as_ref();
        Self { data: slice.as_ptr(), len: slice.len(), on_gpu: false, borrow: PhantomData }
    }
}

impl<'a, T, Source: AsMut<[T]> + ?Sized> From<&'a mut Source> for SliceMut<'a, T> {
    fn from(source: &'a mut Source) -> Self {
        let slice = source.as_mut();
        let (len, data) = (slice.len(), slice.as_mut_ptr());
        Self(Slice { data, len, on_gpu: false, borrow: PhantomData }, PhantomData)
    }
}
