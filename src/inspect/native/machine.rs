//! What differs between processors: the registers' DWARF numbers, and how a call is encoded.

pub use processor::*;

/// The instruction before a return address.
#[derive(Clone, Copy, PartialEq)]
pub enum Call {
    To(u64),
    Indirect,
}

#[cfg(target_arch = "x86_64")]
mod processor {
    use crate::inspect::elf::Bytes;
    use crate::inspect::native::machine::Call;

    pub const FP: usize = 6;
    pub const SP: usize = 7;
    /// A call puts the return address on the stack.
    pub const LINK: Option<usize> = None;

    pub fn code_address(saved: u64) -> u64 {
        saved
    }

    pub fn call_before(code: &Bytes, address: u64) -> Option<Call> {
        let bytes = code.get::<[u8; 7]>(address.checked_sub(7)?)?;
        if bytes[2] == 0xe8 {
            let target = relative(code, address - 4)?;
            return Some(Call::To(behind_stub(code, target).unwrap_or(target)));
        }
        let is_call = |at: usize| bytes[at] == 0xff && bytes[at + 1] >> 3 & 7 == 2;
        [0, 1, 3, 4, 5]
            .into_iter()
            .any(is_call)
            .then_some(Call::Indirect)
    }

    fn relative(code: &Bytes, at: u64) -> Option<u64> {
        (at + 4).checked_add_signed(code.get::<i32>(at)?.into())
    }

    /// Where a stub of the procedure linkage table jumps to.
    fn behind_stub(code: &Bytes, stub: u64) -> Option<u64> {
        match code.get::<[u8; 7]>(stub)? {
            [0xff, 0x25, ..] => code.get(relative(code, stub + 2)?),
            [0xf3, 0x0f, 0x1e, 0xfa, 0xff, 0x25, _] => code.get(relative(code, stub + 6)?),
            [0xf3, 0x0f, 0x1e, 0xfa, 0xf2, 0xff, 0x25] => code.get(relative(code, stub + 7)?),
            _ => None,
        }
    }

    /// What the first `sub rsp, N` of the function at `start` takes, if it comes before `pc`.
    pub fn locals_size(code: &Bytes, start: u64, pc: u64) -> u64 {
        let size = (start..pc.min(start + 48)).find_map(|at| match code.get::<[u8; 4]>(at)? {
            [0x48, 0x83, 0xec, size] => Some(size.into()),
            [0x48, 0x81, 0xec, _] => code.get::<u32>(at + 3),
            _ => None,
        });
        size.unwrap_or(0).into()
    }
}

#[cfg(not(target_arch = "x86_64"))]
mod processor {
    use crate::inspect::elf::Bytes;
    use crate::inspect::native::machine::Call;

    pub const FP: usize = 29;
    pub const SP: usize = 31;
    pub const LINK: Option<usize> = Some(30);

    /// Without the signature of pointer authentication.
    pub fn code_address(saved: u64) -> u64 {
        saved & ((1 << 48) - 1)
    }

    /// `bl` or `blr`. A stub's target is not worked out, so any of them may be the call.
    pub fn call_before(code: &Bytes, address: u64) -> Option<Call> {
        let at = address.checked_sub(4)?;
        let instruction = code.get::<u32>(at)?;
        if instruction >> 26 != 0b100101 {
            return (instruction & 0xfeff_f000 == 0xd63f_0000).then_some(Call::Indirect);
        }
        let target = at.checked_add_signed(((instruction << 6) as i32 >> 4).into())?;
        let is_adrp_x16 = |it: &u32| it & 0x9f00_001f == 0x9000_0010;
        let is_stub = code.get::<[u32; 2]>(target)?.iter().any(is_adrp_x16);
        Some(if is_stub {
            Call::Indirect
        } else {
            Call::To(target)
        })
    }

    /// GCC puts the frame record at the bottom of the frame.
    pub fn locals_size(_: &Bytes, _: u64, _: u64) -> u64 {
        0
    }
}
