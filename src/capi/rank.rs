//! The C face of rank detection.

use std::ffi::c_char;

use super::boundary::call;
use super::pointers::{self, SizedStruct};
use super::status::{UNHANG_UNKNOWN, unhang_status};
use crate::rank::{self, Rank};
use crate::{Error, Result};

/// A process's place in its job. `unhang_rank_detect` fills one, and options take one.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct unhang_rank_info {
    /// The struct's sizeof.
    pub size: usize,
    /// The index among all the job's processes.
    pub rank: i32,
    /// How many processes the job has, or `UNHANG_UNKNOWN`. In options, 0 is unknown too.
    pub world_size: i32,
    /// The index among the job's processes on this host, or `UNHANG_UNKNOWN`.
    pub local_rank: i32,
    /// Zero.
    pub reserved: i32,
    /// The variables that were used, such as "RANK, WORLD_SIZE", or "". Options ignore it.
    pub source: [c_char; 96],
}

// SAFETY: it starts with its size, and holds only numbers, with no padding.
unsafe impl SizedStruct for unhang_rank_info {}

/// Finds this process's rank in its launcher's variables. With none it is rank 0 of 1.
///
/// Set `out->size` first. The variables are read at each call, so no thread may be changing them.
/// Returns `UNHANG_OK`, or `UNHANG_INVALID` with a message that names the variable that is wrong.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_rank_detect(out: *mut unhang_rank_info) -> unhang_status {
    call(|| {
        let found = rank::detect()?;
        let known = |number: Option<u32>| number.map_or(UNHANG_UNKNOWN, u32::cast_signed);
        let info = unhang_rank_info {
            size: 0,
            rank: found.rank.cast_signed(),
            world_size: known(found.world_size),
            local_rank: known(found.local_rank),
            reserved: 0,
            source: pointers::text_field(&found.source),
        };
        // SAFETY: NULL, or a struct as long as its size says.
        unsafe { pointers::write_struct(out, "out", info) }
    })
}

/// Checks a rank that the caller has filled in, as every call that takes one does.
///
/// `rank` is only borrowed. Returns `UNHANG_OK`, or `UNHANG_INVALID` with a message that names the field.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unhang_rank_check(rank: *const unhang_rank_info) -> unhang_status {
    call(|| {
        // SAFETY: NULL, or a struct as long as its size says.
        unsafe { read(rank) }?
            .map(drop)
            .ok_or_else(|| pointers::null("rank"))
    })
}

/// The rank that a caller gave, or `None` for NULL.
pub(super) unsafe fn read(pointer: *const unhang_rank_info) -> Result<Option<Rank>> {
    if pointer.is_null() {
        return Ok(None);
    }
    // SAFETY: a struct as long as its size says.
    let info = unsafe { pointers::read_struct(pointer, "rank") }?;
    if info.reserved != 0 {
        let given = info.reserved;
        return Err(Error::invalid(format!(
            "rank->reserved is {given}; leave it zero"
        )));
    }
    let number = |name, given: i32| {
        u32::try_from(given).map_err(|_| {
            Error::invalid(format!(
                "{name} is {given}; give a number that is not negative"
            ))
        })
    };
    let optional = |name, given| (given != UNHANG_UNKNOWN).then(|| number(name, given));
    let world_size = optional("world_size", info.world_size).transpose()?;
    Rank::new(
        number("rank", info.rank)?,
        world_size.filter(|&size| size != 0),
        optional("local_rank", info.local_rank).transpose()?,
    )
    .map(Some)
}
