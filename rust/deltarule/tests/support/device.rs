//! Memory on the CPU or on GPU 0, so that one test serves both.

use deltarule::{Context, Element, Plan, Result, Slice, SliceMut, Tensor, TensorMut};

#[cfg(feature = "cuda")]
use super::cuda;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Device {
    Cpu,
    #[cfg(feature = "cuda")]
    Gpu,
}

/// The CPU, and the GPU if there is one.
pub fn devices() -> Vec<Device> {
    #[cfg(feature = "cuda")]
    if deltarule::gpu_is_usable(0) {
        println!("on the CPU and the GPU");
        return vec![Device::Cpu, Device::Gpu];
    }
    println!("on the CPU alone");
    vec![Device::Cpu]
}

impl Device {
    /// Runs `call` in a context of this device, which has that much workspace.
    #[cfg_attr(not(feature = "cuda"), allow(unused_variables))]
    pub fn run<T>(
        self,
        workspace_bytes: usize,
        call: impl FnOnce(&Context) -> Result<T>,
    ) -> Result<T> {
        match self {
            Self::Cpu => call(&Context::cpu_with_threads(1)),
            #[cfg(feature = "cuda")]
            Self::Gpu => {
                let mut workspace = self.buffer(&vec![0xFF_u8; workspace_bytes]);
                let stream = cuda::Stream::new();
                // SAFETY: the stream outlives the context, and waits for its work when dropped.
                let context = unsafe { Context::cuda(0, stream.0) };
                call(&context.with_workspace(workspace.slice_mut())?)
            }
        }
    }

    pub fn forward(self, mut call: deltarule::Call) -> Result<Plan> {
        let plan = self.run(0, |context| call.plan_forward(context))?;
        self.run(plan.workspace_bytes, |context| call.forward(context)).map(|()| plan)
    }

    pub fn buffer<T: Element>(self, values: &[T]) -> Buffer<T> {
        match self {
            Self::Cpu => Buffer::Host(values.to_vec()),
            #[cfg(feature = "cuda")]
            Self::Gpu => Buffer::Gpu(cuda::Memory::new(values)),
        }
    }

    pub fn poisoned(self, len: usize) -> Buffer<f32> {
        self.buffer(&vec![f32::NAN; len])
    }
}

pub enum Buffer<T> {
    Host(Vec<T>),
    #[cfg(feature = "cuda")]
    Gpu(cuda::Memory<T>),
}

impl<T: Element> Buffer<T> {
    pub fn slice(&self) -> Slice<'_, T> {
        match self {
            Self::Host(values) => values.into(),
            #[cfg(feature = "cuda")]
            // SAFETY: `Device::run` returns only when its stream is idle.
            Self::Gpu(memory) => unsafe { Slice::on_gpu(memory.data, memory.len) },
        }
    }

    pub fn slice_mut(&mut self) -> SliceMut<'_, T> {
        match self {
            Self::Host(values) => values.into(),
            #[cfg(feature = "cuda")]
            // SAFETY: as in `slice`.
            Self::Gpu(memory) => unsafe { SliceMut::on_gpu(memory.data, memory.len) },
        }
    }

    pub fn view<const RANK: usize>(&self, shape: [usize; RANK]) -> Tensor<'_> {
        Tensor::new(self.slice(), shape)
    }

    pub fn view_mut<const RANK: usize>(&mut self, shape: [usize; RANK]) -> TensorMut<'_> {
        TensorMut::new(self.slice_mut(), shape)
    }

    pub fn read(&self) -> Vec<T> {
        match self {
            Self::Host(values) => values.clone(),
            #[cfg(feature = "cuda")]
            Self::Gpu(memory) => memory.read(),
        }
    }
}
