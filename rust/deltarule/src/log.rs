use crate::error::check;
use crate::operands::{tensors, Operands};
use crate::{sys, Context, Result, StateLayout, Tensor, TensorMut};

/// The last axis of a log with room for `capacity` tokens. `None` if an argument is out of range.
pub fn log_floats(key_dim: usize, value_dim: usize, capacity: usize) -> Option<usize> {
    let [key_dim, value_dim, capacity] = [key_dim, value_dim, capacity].map(i32::try_from);
    // SAFETY: it takes any numbers.
    let floats =
        unsafe { sys::deltarule_log_floats(key_dim.ok()?, value_dim.ok()?, capacity.ok()?) };
    (floats > 0).then_some(floats as usize)
}

/// Brings slots of a pool up to date with their logs, before anything else reads or copies them.
#[derive(Debug)]
#[must_use = "a flush does nothing until it is run"]
pub struct Flush<'a> {
    raw: sys::deltarule_flush_args,
    operands: Operands<'a>,
}

impl<'a> Flush<'a> {
    /// Every slot of `state`, which is `[slots, HV, K, V]` or as `layout` says.
    pub fn new(state: TensorMut<'a>, log: TensorMut<'a>, layout: StateLayout) -> Self {
        let mut operands = Operands::default();
        let raw = sys::deltarule_flush_args {
            state: operands.add_mut("state", state),
            log: operands.add_mut("log", log),
            state_layout: layout as i32,
            ..Default::default()
        };
        Self { raw, operands }
    }

    tensors! { raw, "":
        /// `[N]`: only these slots.
        slots: Tensor,
        /// `[N]`: needed for the slots that hold drafts.
        accepted: Tensor,
        /// As [`Call::faults`](crate::Call::faults).
        faults: TensorMut,
    }

    /// A slot that pads, as negative ones always do.
    pub fn padding_slot(mut self, slot: i64) -> Self {
        self.raw.padding_slot = slot;
        self.raw.flags |= sys::DELTARULE_HAS_PADDING_SLOT;
        self
    }

    /// Flushes, or on a GPU enqueues that. It needs no workspace.
    pub fn run(&mut self, context: &Context) -> Result<()> {
        self.operands.check(context)?;
        // SAFETY: the operands are checked, and whatever the call writes came as a `TensorMut`.
        check(unsafe { sys::deltarule_flush_log(&self.raw, &context.raw) })
    }
}
