//! The little that the tests need of the CUDA runtime, which the library has linked already.

use std::ffi::c_void;
use std::ptr::null_mut;

const INFERRED_DIRECTION: i32 = 4;
const NON_BLOCKING: u32 = 1;

extern "C" {
    fn cudaMalloc(data: *mut *mut c_void, bytes: usize) -> i32;
    fn cudaFree(data: *mut c_void) -> i32;
    fn cudaMemcpy(to: *mut c_void, from: *const c_void, bytes: usize, direction: i32) -> i32;
    fn cudaDeviceSynchronize() -> i32;
    fn cudaStreamCreateWithFlags(stream: *mut *mut c_void, flags: u32) -> i32;
    fn cudaStreamSynchronize(stream: *mut c_void) -> i32;
    fn cudaStreamDestroy(stream: *mut c_void) -> i32;
}

pub struct Stream(pub *mut c_void);

impl Stream {
    pub fn new() -> Self {
        let mut stream = null_mut();
        // SAFETY: it only writes the handle.
        assert_eq!(unsafe { cudaStreamCreateWithFlags(&mut stream, NON_BLOCKING) }, 0);
        Self(stream)
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: the stream is ours.
        assert_eq!(unsafe { (cudaStreamSynchronize(self.0), cudaStreamDestroy(self.0)) }, (0, 0));
    }
}

pub struct Memory<T> {
    pub data: *mut T,
    pub len: usize,
}

impl<T: Copy> Memory<T> {
    pub fn new(values: &[T]) -> Self {
        let (mut data, bytes) = (null_mut(), size_of_val(values));
        // SAFETY: both sides of the copy have `bytes`.
        unsafe {
            assert_eq!(cudaMalloc(&mut data, bytes.max(1)), 0);
            assert_eq!(cudaMemcpy(data, values.as_ptr().cast(), bytes, INFERRED_DIRECTION), 0);
            assert_eq!(cudaDeviceSynchronize(), 0);
        }
        Self { data: data.cast(), len: values.len() }
    }

    pub fn read(&self) -> Vec<T> {
        let mut values = Vec::<T>::with_capacity(self.len);
        let (to, bytes) = (values.as_mut_ptr().cast(), self.len * size_of::<T>());
        // SAFETY: the copy fills the capacity.
        unsafe {
            assert_eq!(cudaMemcpy(to, self.data.cast(), bytes, INFERRED_DIRECTION), 0);
            values.set_len(self.len);
        }
        values
    }
}

impl<T> Drop for Memory<T> {
    fn drop(&mut self) {
        // SAFETY: the memory is ours.
        unsafe { cudaFree(self.data.cast()) };
    }
}
