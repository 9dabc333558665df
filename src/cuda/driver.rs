//! Finds the CUDA driver and its functions. A driver that is missing, old or broken gives an error,
//! never a panic, and nothing is loaded before the first call.
//!
//! cudarc supplies the types. Its loader prefers `libcuda.so`, which may be the toolkit's stub or
//! another driver than the trainer's. Its wrappers panic on a missing function, and return an enum
//! that cannot hold the codes of a newer driver.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};

use cudarc::driver::sys::{CUcontext, CUdevice, CUdeviceptr, CUevent, CUresult, CUstream};
use once_cell::race::OnceBox;

use crate::os::fork::Origin;
use crate::{Error, Result, Status};

/// What a driver function returned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
#[must_use]
pub(super) struct Code(c_uint);

impl Code {
    pub(super) fn is(self, result: CUresult) -> bool {
        self.0 == result as c_uint
    }

    pub(super) fn is_success(self) -> bool {
        self.is(CUresult::CUDA_SUCCESS)
    }
}

macro_rules! functions {
    ($($symbol:ident($($argument:ty),*);)*) => {
        /// The functions, under the names that the driver exports. Every driver since CUDA 11 has them.
        #[allow(non_snake_case)]
        pub(super) struct Driver {
            $(pub(super) $symbol: unsafe extern "C" fn($($argument),*) -> Code,)*
        }

        impl Driver {
            /// # Safety
            /// `library` came from `open`.
            unsafe fn look_up(library: *mut c_void) -> Result<Self> {
                // SAFETY: the library is never unloaded, and each type is that of `cuda.h`.
                unsafe {
                    Ok(Self {
                        $($symbol: std::mem::transmute::<
                            *mut c_void,
                            unsafe extern "C" fn($($argument),*) -> Code,
                        >(find(library, concat!(stringify!($symbol), "\0"))?),)*
                    })
                }
            }
        }
    };
}

functions! {
    cuGetErrorName(Code, *mut *const c_char);
    cuInit(c_uint);
    cuDeviceGetCount(*mut c_int);
    cuDeviceGet(*mut CUdevice, c_int);
    cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice);
    cuDevicePrimaryCtxRelease_v2(CUdevice);
    cuCtxPushCurrent_v2(CUcontext);
    cuCtxPopCurrent_v2(*mut CUcontext);
    cuThreadExchangeStreamCaptureMode(*mut c_uint);
    cuMemAlloc_v2(*mut CUdeviceptr, usize);
    cuMemFree_v2(CUdeviceptr);
    cuMemHostAlloc(*mut *mut c_void, usize, c_uint);
    cuMemFreeHost(*mut c_void);
    cuMemcpyHtoDAsync_v2(CUdeviceptr, *const c_void, usize, CUstream);
    cuStreamCreate(*mut CUstream, c_uint);
    cuStreamDestroy_v2(CUstream);
    cuStreamQuery(CUstream);
    cuStreamIsCapturing(CUstream, *mut c_uint);
    cuStreamWaitEvent(CUstream, CUevent, c_uint);
    cuEventCreate(*mut CUevent, c_uint);
    cuEventDestroy_v2(CUevent);
    cuEventQuery(CUevent);
    cuEventRecord(CUevent, CUstream);
}

static LOADED_IN: OnceBox<Origin> = OnceBox::new();
static DRIVER: OnceBox<Driver> = OnceBox::new();

impl Driver {
    /// The initialised driver. Racing threads each load it, as a lock would not survive `fork`.
    pub(super) fn get() -> Result<&'static Self> {
        if LOADED_IN.get().is_some_and(|origin| origin.is_inherited()) {
            return Err(Error::fixed(
                Status::Unavailable,
                "CUDA cannot be used in a child that was forked after its parent started the driver; fork first, or spawn the child",
            ));
        }
        DRIVER.get_or_try_init(|| Self::load().map(Box::new))
    }

    fn load() -> Result<Self> {
        let library = open()?;
        LOADED_IN.get_or_init(|| Box::new(Origin::current()));
        // SAFETY: it has just been opened.
        let driver = unsafe { Self::look_up(library) }?;
        // SAFETY: the flags must be zero.
        let code = unsafe { (driver.cuInit)(0) };
        if !code.is_success() {
            let hint = if code.is(CUresult::CUDA_ERROR_STUB_LIBRARY) {
                "take the CUDA toolkit's stubs directory out of LD_LIBRARY_PATH"
            } else {
                "check nvidia-smi and CUDA_VISIBLE_DEVICES, and that this process was not forked from one that uses CUDA"
            };
            return Err(Error::new(
                Status::Unavailable,
                format!(
                    "the CUDA driver did not start: {}; {hint}",
                    driver.name(code)
                ),
            ));
        }
        Ok(driver)
    }

    pub(super) fn device_count(&self) -> Result<i32> {
        let mut count = 0;
        // SAFETY: a valid out pointer.
        self.check("counting the GPUs", unsafe {
            (self.cuDeviceGetCount)(&mut count)
        })?;
        Ok(count)
    }

    /// Turns a code into an error with the driver's own name for it.
    pub(super) fn check(&self, doing: &str, code: Code) -> Result<()> {
        if code.is_success() {
            return Ok(());
        }
        let status = if code.is(CUresult::CUDA_ERROR_OUT_OF_MEMORY) {
            Status::Exhausted
        } else if code.is(CUresult::CUDA_ERROR_INVALID_DEVICE)
            || code.is(CUresult::CUDA_ERROR_INVALID_HANDLE)
        {
            Status::Invalid
        } else if code.is(CUresult::CUDA_ERROR_DEINITIALIZED) {
            // The process is exiting, which is no failure.
            Status::Cancelled
        } else {
            Status::Failed
        };
        Err(Error::new(
            status,
            format!("{} while {doing}", self.name(code)),
        ))
    }

    fn name(&self, code: Code) -> String {
        let mut name = std::ptr::null();
        // SAFETY: a valid out pointer, which gets NULL or a static string.
        unsafe {
            if (self.cuGetErrorName)(code, &mut name).is_success() && !name.is_null() {
                return CStr::from_ptr(name).to_string_lossy().into_owned();
            }
        }
        format!("CUDA error {}", code.0)
    }
}

/// Opens the driver under the name that the CUDA runtime uses, so that the process has just one.
fn open() -> Result<*mut c_void> {
    // SAFETY: this runs the driver's initialisers, as any use of CUDA does.
    let library = unsafe { libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY) };
    if !library.is_null() {
        return Ok(library);
    }
    // SAFETY: it gives NULL, or a string that lasts until this thread next calls the loader.
    let reason = unsafe { libc::dlerror().as_ref().map(|text| CStr::from_ptr(text)) };
    Err(Error::new(
        Status::Unavailable,
        format!(
            "no CUDA driver was found ({}); the feed needs an NVIDIA GPU and its driver",
            reason.unwrap_or(c"libcuda.so.1").to_string_lossy()
        ),
    ))
}

/// # Safety
/// `library` came from `open`, and `symbol` ends in NUL.
unsafe fn find(library: *mut c_void, symbol: &str) -> Result<*mut c_void> {
    // SAFETY: the caller's promise.
    let function = unsafe { libc::dlsym(library, symbol.as_ptr().cast()) };
    if function.is_null() {
        return Err(Error::new(
            Status::Unavailable,
            format!(
                "the CUDA driver lacks {}; install a driver for CUDA 11 or later",
                symbol.trim_end_matches('\0')
            ),
        ));
    }
    Ok(function)
}

/// The driver's version and its devices, in words. It starts the driver.
pub fn describe_driver() -> String {
    let version = open().and_then(|library| {
        let mut version: c_int = 0;
        // SAFETY: it has just been opened, the type is that of `cuda.h`, and the pointer is valid.
        let _ = unsafe {
            let get: unsafe extern "C" fn(*mut c_int) -> Code =
                std::mem::transmute(find(library, "cuDriverGetVersion\0")?);
            get(&mut version)
        };
        Ok(format!("{}.{}", version / 1000, version % 1000 / 10))
    });
    match version.map(|version| (version, Driver::get().and_then(Driver::device_count))) {
        Ok((version, Ok(count))) => format!("driver for CUDA {version}, devices: {count}"),
        Ok((version, Err(why))) => format!("driver for CUDA {version}, no usable device ({why})"),
        Err(why) => format!("no driver ({why})"),
    }
}
