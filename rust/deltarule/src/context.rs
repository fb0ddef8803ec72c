use std::ffi::c_void;
use std::marker::PhantomData;

use crate::error::check;
use crate::{sys, Error, Result, SliceMut};

/// Where a call runs.
#[derive(Debug)]
pub struct Context<'a> {
    pub(crate) raw: sys::deltarule_context,
    workspace: PhantomData<&'a mut [u8]>,
}

impl<'a> Context<'a> {
    /// The CPU, with OpenMP's default number of threads.
    pub fn cpu() -> Self {
        Self { raw: Default::default(), workspace: PhantomData }
    }

    /// The CPU, with at most this many threads.
    pub fn cpu_with_threads(threads: usize) -> Self {
        let threads = threads.clamp(1, i32::MAX as usize) as i32;
        Self { raw: sys::deltarule_context { threads, ..Default::default() }, ..Self::cpu() }
    }

    /// A stream of the GPU with this ordinal. Calls only enqueue work on it.
    ///
    /// # Safety
    ///
    /// `stream` is null, or a `cudaStream_t` of that GPU for as long as the context lives.
    pub unsafe fn cuda(device_index: i32, stream: *mut c_void) -> Self {
        let device = sys::DELTARULE_CUDA;
        let raw = sys::deltarule_context { device, device_index, stream, ..Default::default() };
        Self { raw, ..Self::cpu() }
    }

    /// Gives calls the device memory that their [`Plan`](crate::Plan) asks for.
    pub fn with_workspace(mut self, workspace: SliceMut<'a, u8>) -> Result<Self> {
        if !workspace.0.on_gpu {
            return Err(Error::invalid("workspace", "GPU memory", "a host slice"));
        }
        self.raw.workspace = workspace.0.data.cast_mut().cast();
        self.raw.workspace_bytes = workspace.0.len;
        Ok(self)
    }

    pub(crate) fn is_gpu(&self) -> bool {
        self.raw.device == sys::DELTARULE_CUDA
    }
}

/// Whether this build can run on the GPU with this ordinal.
pub fn gpu_is_usable(device_index: i32) -> bool {
    // SAFETY: it takes any numbers.
    unsafe {
        sys::deltarule_supports(sys::DELTARULE_CUDA, device_index, sys::DELTARULE_ISA_BEST) != 0
    }
}

/// A bad index on a GPU makes that sequence's results NaN. After this, the next call on that GPU is
/// also refused with [`EarlierFault`](crate::ErrorKind::EarlierFault) and the cause.
pub fn watch_faults(device_index: i32) -> Result<()> {
    // SAFETY: it takes any number.
    check(unsafe { sys::deltarule_watch_faults(device_index) })
}
