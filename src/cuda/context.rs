//! A device's primary context, and the calls that the feed makes in it. The calling thread gets its
//! own current context back, and no call here waits for the GPU.

use std::ffi::{c_uint, c_void};
use std::marker::PhantomData;
use std::ptr::null_mut;

use cudarc::driver::sys::{
    CUcontext, CUdevice, CUevent, CUevent_flags, CUresult, CUstream, CUstream_flags,
    CUstreamCaptureMode, CUstreamCaptureStatus,
};

use super::driver::{Code, Driver};
use super::exit::DriverCall;
use crate::{Error, Result};

/// A CUDA stream that somebody else owns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stream(pub(super) CUstream);

#[derive(Clone, Copy)]
pub(super) struct CudaEvent(pub(super) CUevent);

/// One reference to a primary context. It is given up only by [`Context::release`].
pub(super) struct Context {
    driver: &'static Driver,
    device: CUdevice,
    handle: CUcontext,
}

// SAFETY: the driver lets any thread use its handles.
unsafe impl Send for Stream {}
// SAFETY: as above.
unsafe impl Sync for Stream {}
// SAFETY: as above.
unsafe impl Send for CudaEvent {}
// SAFETY: as above.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Stream {
    /// The legacy default stream, `CU_STREAM_LEGACY`.
    pub const DEFAULT: Self = Self(std::ptr::without_provenance_mut(1));

    /// Takes a `CUstream` or a `cudaStream_t`.
    ///
    /// The per-thread default stream becomes the legacy one, which is ordered with it both ways.
    /// Its own handle would mean another stream on the thread that lets go of the batch.
    ///
    /// # Safety
    /// The stream must exist for as long as any batch that is used on it.
    pub unsafe fn from_raw(handle: *mut c_void) -> Self {
        match handle.addr() {
            0..=2 => Self::DEFAULT,
            _ => Self(handle.cast()),
        }
    }
}

impl Context {
    pub(super) fn retain(driver: &'static Driver, ordinal: i32) -> Result<Self> {
        let _call = DriverCall::begin()?;
        let (mut device, mut handle) = (0, null_mut());
        // SAFETY: a valid out pointer.
        let found = unsafe { (driver.cuDeviceGet)(&mut device, ordinal) };
        if !found.is_success() {
            let count = driver.device_count()?;
            driver.check(
                &format!("opening device {ordinal}; this process sees {count}, numbered from 0"),
                found,
            )?;
        }
        // SAFETY: a valid out pointer, and a device that the driver gave.
        let retained = unsafe { (driver.cuDevicePrimaryCtxRetain)(&mut handle, device) };
        driver.check(&format!("opening device {ordinal}"), retained)?;
        Ok(Self {
            driver,
            device,
            handle,
        })
    }

    /// # Safety
    /// This is the last use of the context, and of all that was made in it.
    pub(super) unsafe fn release(&self) -> Result<()> {
        let _call = DriverCall::begin()?;
        // SAFETY: it matches the retain, by the caller's promise.
        let code = unsafe { (self.driver.cuDevicePrimaryCtxRelease_v2)(self.device) };
        self.driver.check("releasing the context", code)
    }

    pub(super) fn enter(&self) -> Result<Current> {
        let (driver, call) = (self.driver, DriverCall::begin()?);
        // SAFETY: the context is retained.
        driver.check("entering the context", unsafe {
            (driver.cuCtxPushCurrent_v2)(self.handle)
        })?;
        // In the default mode, a query or a free here would ruin a graph that another thread captures.
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED as c_uint;
        // SAFETY: a valid pointer to a valid mode.
        let exchanged = unsafe { (driver.cuThreadExchangeStreamCaptureMode)(&mut mode) };
        let capture_mode = exchanged.is_success().then_some(mode);
        Ok(Current {
            driver,
            capture_mode,
            _call: call,
            _this_thread: PhantomData,
        })
    }
}

/// Shows that the context is current on this thread, until it is dropped.
///
/// Its methods take handles that are alive: `Memory` destroys none before the last user has gone.
pub(super) struct Current {
    pub(super) driver: &'static Driver,
    capture_mode: Option<c_uint>,
    _call: DriverCall,
    _this_thread: PhantomData<*const ()>,
}

impl Current {
    /// A stream that is not ordered with the default one, so its copies overlap the kernels there.
    pub(super) fn new_stream(&self) -> Result<Stream> {
        let mut stream = null_mut();
        // SAFETY: a valid out pointer.
        let code = unsafe {
            (self.driver.cuStreamCreate)(
                &mut stream,
                CUstream_flags::CU_STREAM_NON_BLOCKING as c_uint,
            )
        };
        self.driver
            .check("making a stream", code)
            .map(|()| Stream(stream))
    }

    pub(super) fn new_event(&self) -> Result<CudaEvent> {
        let mut event = null_mut();
        // SAFETY: a valid out pointer.
        let code = unsafe {
            (self.driver.cuEventCreate)(
                &mut event,
                CUevent_flags::CU_EVENT_DISABLE_TIMING as c_uint,
            )
        };
        self.driver
            .check("making an event", code)
            .map(|()| CudaEvent(event))
    }

    pub(super) fn record(&self, event: CudaEvent, stream: Stream) -> Result<()> {
        // SAFETY: the type's rule.
        let code = unsafe { (self.driver.cuEventRecord)(event.0, stream.0) };
        self.driver.check(
            "recording an event on a stream, which must belong to the feed's device",
            code,
        )
    }

    /// As [`Current::record`] on a user's stream. An event inside a graph would order nothing.
    pub(super) fn record_outside_capture(&self, event: CudaEvent, stream: Stream) -> Result<()> {
        const NOT_CAPTURING: c_uint =
            CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE as c_uint;
        let mut status = NOT_CAPTURING;
        // SAFETY: the type's rule, and a valid out pointer.
        let code = unsafe { (self.driver.cuStreamIsCapturing)(stream.0, &mut status) };
        // This code is the default stream's answer while a stream that is ordered with it captures.
        if code.is(CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT)
            || code.is_success() && status != NOT_CAPTURING
        {
            return Err(Error::invalid(
                "a batch was taken or let go on a stream that is capturing a graph; do both outside the capture",
            ));
        }
        self.driver
            .check("looking at the consumer's stream", code)?;
        self.record(event, stream)
    }

    /// Makes later work on `stream` wait for what `event` holds now. Recording it again changes nothing.
    pub(super) fn order(&self, stream: Stream, event: CudaEvent) -> Result<()> {
        // SAFETY: the type's rule.
        let code = unsafe { (self.driver.cuStreamWaitEvent)(stream.0, event.0, 0) };
        self.driver.check("making a stream wait for an event", code)
    }

    /// An event that was never recorded is done.
    pub(super) fn is_done(&self, event: CudaEvent) -> Result<bool> {
        // SAFETY: the type's rule.
        self.readiness(unsafe { (self.driver.cuEventQuery)(event.0) })
    }

    pub(super) fn is_idle(&self, stream: Stream) -> Result<bool> {
        // SAFETY: the type's rule.
        self.readiness(unsafe { (self.driver.cuStreamQuery)(stream.0) })
    }

    fn readiness(&self, code: Code) -> Result<bool> {
        if code.is(CUresult::CUDA_ERROR_NOT_READY) {
            return Ok(false);
        }
        self.driver
            .check("waiting for the GPU", code)
            .map(|()| true)
    }
}

impl Drop for Current {
    fn drop(&mut self) {
        // SAFETY: each call undoes one of `enter`, on the same thread. They fail only at exit.
        unsafe {
            if let Some(mut mode) = self.capture_mode {
                let _ = (self.driver.cuThreadExchangeStreamCaptureMode)(&mut mode);
            }
            let _ = (self.driver.cuCtxPopCurrent_v2)(&mut null_mut());
        }
    }
}
