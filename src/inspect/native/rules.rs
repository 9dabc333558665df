//! How to get from a frame to its caller's, by the `.eh_frame` that is loaded with the code.

use addr2line::gimli::{
    BaseAddresses, CfaRule, EhFrame, EhFrameHdr, Encoding, EvaluationResult, Register,
    RegisterRule, UnwindContext, UnwindExpression, UnwindSection, Value, Vendor,
};

use super::machine::{self, FP, SP};
use crate::inspect::elf::{Bytes, Module};

/// By their DWARF numbers. Those of a sleeping thread are mostly unknown.
pub type Values = [Option<u64>; 32];

/// The rule for one instruction. The CFA is the caller's stack pointer.
pub struct Rule {
    pub function: u64,
    pub is_signal: bool,
    cfa: CfaRule<usize>,
    saved: Vec<(Register, RegisterRule<usize>)>,
    return_register: Register,
    section: EhFrame<Bytes>,
    encoding: Encoding,
}

impl Rule {
    pub fn find(memory: &Bytes, module: &Module, address: u64) -> Option<Self> {
        let header_at = module.address_of(libc::PT_GNU_EH_FRAME)?;
        let bases = BaseAddresses::default().set_eh_frame_hdr(header_at);
        let header = EhFrameHdr::from(memory.part(header_at, u32::MAX.into()));
        let header = header.parse(&bases, 8).ok()?;
        let section_at = header.eh_frame_ptr().direct().ok()?;
        let bases = bases.set_eh_frame(section_at);
        let mut section = EhFrame::from(memory.part(section_at, u32::MAX.into()));
        if cfg!(target_arch = "aarch64") {
            section.set_vendor(Vendor::AArch64);
        }
        let entry_at = header.table()?.lookup(address, &bases).ok()?;
        let offset = entry_at.direct().ok()?.checked_sub(section_at)? as usize;
        let entry = section.fde_from_offset(&bases, offset.into(), EhFrame::cie_from_offset);
        let (entry, mut context) = (entry.ok()?, UnwindContext::new());
        let row = entry.unwind_info_for_address(&section, &bases, &mut context, address);
        let row = row.ok()?;
        let return_register = entry.cie().return_address_register();
        Some(Self {
            function: entry.initial_address(),
            is_signal: entry.is_signal_trampoline(),
            cfa: row.cfa().clone(),
            saved: row.registers().cloned().collect(),
            return_register,
            section,
            encoding: entry.cie().encoding(),
        })
    }

    /// Whether nobody has called this function: it starts a thread.
    pub fn is_outermost(&self) -> bool {
        (self.saved).contains(&(self.return_register, RegisterRule::Undefined))
    }

    /// The bytes that the function has pushed below its frame record.
    pub fn pushed(&self) -> u64 {
        let offsets = self.saved.iter().filter_map(|it| self.offset_of(it.0));
        let below = offsets.min().zip(self.offset_of(Register(FP as u16)));
        below.map_or(0, |(lowest, record)| record.abs_diff(lowest))
    }

    fn offset_of(&self, register: Register) -> Option<i64> {
        match self.saved.iter().find(|it| it.0 == register)?.1 {
            RegisterRule::Offset(offset) => Some(offset),
            _ => None,
        }
    }

    /// The caller's registers and the return address, unless a register that it takes is unknown.
    pub fn caller(&self, own: &Values, stack: &Bytes) -> Option<(Values, u64)> {
        let value = |register: Register| *own.get(usize::from(register.0))?;
        let cfa = match self.cfa {
            CfaRule::RegisterAndOffset { register, offset } => match value(register) {
                Some(base) => base.checked_add_signed(offset)?,
                // The frame pointer points to where its older value is saved.
                None => own[FP]?
                    .checked_add_signed(self.offset_of(Register(FP as u16))?.checked_neg()?)?,
            },
            CfaRule::Expression(it) => self.evaluate(it, None, own, stack)?,
        };
        let restore = |rule: &RegisterRule<usize>, register| match *rule {
            RegisterRule::SameValue => value(register),
            RegisterRule::Offset(offset) => stack.get(cfa.checked_add_signed(offset)?),
            RegisterRule::ValOffset(offset) => cfa.checked_add_signed(offset),
            RegisterRule::Register(other) => value(other),
            RegisterRule::Expression(it) => stack.get(self.evaluate(it, Some(cfa), own, stack)?),
            RegisterRule::ValExpression(it) => self.evaluate(it, Some(cfa), own, stack),
            _ => None,
        };
        let mut caller = *own;
        caller[SP] = Some(cfa);
        for (register, rule) in &self.saved {
            if let Some(kept) = caller.get_mut(usize::from(register.0)) {
                *kept = restore(rule, *register);
            }
        }
        let address = caller
            .get_mut(usize::from(self.return_register.0))?
            .take()?;
        Some((caller, machine::code_address(address)))
    }

    fn evaluate(
        &self,
        expression: UnwindExpression<usize>,
        cfa: Option<u64>,
        own: &Values,
        stack: &Bytes,
    ) -> Option<u64> {
        let mut machine = expression
            .get(&self.section)
            .ok()?
            .evaluation(self.encoding);
        machine.set_max_iterations(64);
        if let Some(cfa) = cfa {
            machine.set_initial_value(cfa);
        }
        let mut need = machine.evaluate();
        loop {
            need = match need.ok()? {
                EvaluationResult::Complete => return machine.value_result()?.to_u64(!0).ok(),
                EvaluationResult::RequiresMemory {
                    address, size: 8, ..
                } => machine.resume_with_memory(Value::Generic(stack.get(address)?)),
                EvaluationResult::RequiresRegister { register, .. } => {
                    let value = (*own.get(usize::from(register.0))?)?;
                    machine.resume_with_register(Value::Generic(value))
                }
                _ => return None,
            };
        }
    }
}
