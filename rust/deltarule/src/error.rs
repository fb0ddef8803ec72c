use std::ffi::CStr;
use std::fmt;

use crate::sys;

/// Why a call was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A shape, stride, option, index or workspace size, or memory on the wrong device.
    InvalidValue,
    /// An element type.
    InvalidType,
    /// A valid call that this build or device cannot run.
    Unsupported,
    /// Host memory for a CPU call's scratch.
    OutOfMemory,
    /// CUDA reported an error.
    Device,
    /// An earlier call on this GPU met a bad index: see [`watch_faults`](crate::watch_faults).
    EarlierFault,
}

/// A refusal. The call has written nothing, and the message starts with the argument's name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

/// What every call returns.
pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    pub(crate) fn invalid(name: &str, expected: &str, got: impl fmt::Display) -> Self {
        let message = format!("{name}: expected {expected}, got {got}");
        Self { kind: ErrorKind::InvalidValue, message }
    }

    /// The kind of refusal.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

/// The result of the C call that has just returned `status` on this thread.
pub(crate) fn check(status: sys::deltarule_status) -> Result<()> {
    let kind = match status {
        sys::DELTARULE_OK => return Ok(()),
        sys::DELTARULE_INVALID_VALUE => ErrorKind::InvalidValue,
        sys::DELTARULE_INVALID_TYPE => ErrorKind::InvalidType,
        sys::DELTARULE_UNSUPPORTED => ErrorKind::Unsupported,
        sys::DELTARULE_OUT_OF_MEMORY => ErrorKind::OutOfMemory,
        sys::DELTARULE_EARLIER_FAULT => ErrorKind::EarlierFault,
        _ => ErrorKind::Device,
    };
    // SAFETY: the string lasts until this thread's next call.
    let message = unsafe { CStr::from_ptr(sys::deltarule_last_error()) };
    Err(Error { kind, message: message.to_string_lossy().into_owned() })
}
