//! A range of memory or of a file, read a page at a time through a small cache.
//!
//! So a table of any size costs only the pages that are used. Reads fail once the source's budget or
//! its time is spent, which bounds whatever parses them.

use std::borrow::Cow;
use std::cell::{Cell, RefCell};
use std::fmt;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::rc::Rc;

use addr2line::gimli::{self, Error, NativeEndian, Reader, ReaderOffsetId};

use crate::Deadline;
use crate::os::own_memory::{self, Plain};
use crate::os::unshared::Unshared;

const PAGE: u64 = 4096;
const CACHED_PAGES: usize = 256;
/// What one source may read through its cache.
const BUDGET: u64 = 128 << 20;
/// The longest string or block that is taken whole.
const LONGEST: u64 = 1 << 20;

enum Origin {
    Memory,
    File(Unshared<File>),
    /// Bytes, and the address of the first.
    Copy(Vec<u8>, u64),
}

struct Source {
    origin: Origin,
    pages: RefCell<Vec<(u64, Vec<u8>)>>,
    budget: Cell<u64>,
    deadline: Deadline,
}

#[derive(Clone)]
pub struct Bytes {
    source: Rc<Source>,
    start: u64,
    end: u64,
}

impl Bytes {
    /// All of this process's memory. A page that was read once is not read again.
    pub fn memory() -> Self {
        Self::new(Origin::Memory, Deadline::Never)
    }

    pub fn file(file: Unshared<File>, deadline: Deadline) -> Self {
        Self::new(Origin::File(file), deadline)
    }

    /// Memory of which only `bytes`, at `address`, are known.
    pub fn copy(bytes: Vec<u8>, address: u64) -> Self {
        Self::new(Origin::Copy(bytes, address), Deadline::Never)
    }

    fn new(origin: Origin, deadline: Deadline) -> Self {
        let source = Rc::new(Source {
            origin,
            pages: RefCell::new(vec![(u64::MAX, Vec::new()); CACHED_PAGES]),
            budget: Cell::new(BUDGET),
            deadline,
        });
        let (start, end) = (0, i64::MAX as u64);
        Self { source, start, end }
    }

    /// As much of that part as lies within this range.
    pub fn part(&self, offset: u64, length: u64) -> Self {
        let start = self.start.saturating_add(offset).min(self.end);
        let end = start.saturating_add(length).min(self.end);
        let source = self.source.clone();
        Self { source, start, end }
    }

    pub fn get<T: Plain>(&self, offset: u64) -> Option<T> {
        T::filled(|bytes| self.fill(offset, bytes))
    }

    /// The C string at `offset`, or its first `limit` bytes.
    pub fn string(&self, offset: u64, limit: u64) -> Vec<u8> {
        let bytes = (0..limit).map_while(|index| self.get::<u8>(offset.checked_add(index)?));
        bytes.take_while(|&byte| byte != 0).collect()
    }

    /// The whole range, past the cache.
    pub fn to_vec(&self) -> Option<Vec<u8>> {
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(self.len()).ok()?;
        bytes.resize(self.len(), 0);
        (self.source.read(self.start, &mut bytes) == bytes.len()).then_some(bytes)
    }

    /// Whether reads fail because the budget or the time is spent.
    pub fn is_spent(&self) -> bool {
        self.source.budget.get() == 0 || self.source.deadline.has_passed()
    }

    fn fill(&self, offset: u64, mut buffer: &mut [u8]) -> bool {
        let mut at = self.start.saturating_add(offset);
        if at.saturating_add(buffer.len() as u64) > self.end {
            return false;
        }
        let source = &*self.source;
        if let Origin::Copy(..) = source.origin {
            return source.read(at, buffer) == buffer.len();
        }
        let mut pages = source.pages.borrow_mut();
        while !buffer.is_empty() {
            let (number, page) = &mut pages[(at / PAGE) as usize % CACHED_PAGES];
            if *number != at / PAGE {
                let Some(left) = source.budget.get().checked_sub(PAGE) else {
                    return false;
                };
                source.budget.set(left);
                *number = at / PAGE;
                page.resize(PAGE as usize, 0);
                let length = source.read(*number * PAGE, page);
                page.truncate(length);
            }
            let within = (at % PAGE) as usize;
            let length = page.len().saturating_sub(within).min(buffer.len());
            if length == 0 {
                return false;
            }
            buffer[..length].copy_from_slice(&page[within..within + length]);
            buffer = &mut buffer[length..];
            at += length as u64;
        }
        true
    }

    /// The length, if that much is left.
    fn checked(&self, length: usize) -> gimli::Result<u64> {
        match length <= self.len() {
            true => Ok(length as u64),
            false => Err(Error::UnexpectedEof(self.offset_id())),
        }
    }
}

impl Source {
    fn read(&self, at: u64, buffer: &mut [u8]) -> usize {
        match &self.origin {
            Origin::Memory => own_memory::read(at, buffer),
            Origin::File(_) if self.deadline.has_passed() => 0,
            Origin::File(file) => {
                let length = (file.get().and_then(|it| it.read_at(buffer, at))).unwrap_or(0);
                #[cfg(fuzzing)]
                own_memory::mangle(at, &mut buffer[..length]);
                length
            }
            Origin::Copy(bytes, address) => {
                let rest = bytes.get(at.wrapping_sub(*address) as usize..);
                std::io::Read::read(&mut rest.unwrap_or_default(), buffer).unwrap_or(0)
            }
        }
    }
}

impl fmt::Debug for Bytes {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{:#x}..{:#x}", self.start, self.end)
    }
}

impl Reader for Bytes {
    type Endian = NativeEndian;
    type Offset = usize;

    fn endian(&self) -> NativeEndian {
        NativeEndian::default()
    }

    fn len(&self) -> usize {
        (self.end - self.start) as usize
    }

    fn empty(&mut self) {
        self.start = self.end;
    }

    fn truncate(&mut self, length: usize) -> gimli::Result<()> {
        self.end = self.start + self.checked(length)?;
        Ok(())
    }

    fn offset_from(&self, base: &Self) -> usize {
        self.start.wrapping_sub(base.start) as usize
    }

    fn offset_id(&self) -> ReaderOffsetId {
        ReaderOffsetId(self.start)
    }

    fn lookup_offset_id(&self, id: ReaderOffsetId) -> Option<usize> {
        let is_inside = (self.start..=self.end).contains(&id.0);
        is_inside.then(|| (id.0 - self.start) as usize)
    }

    fn find(&self, wanted: u8) -> gimli::Result<usize> {
        let mut bytes = (0..LONGEST).map_while(|offset| self.get::<u8>(offset));
        bytes.position(|byte| byte == wanted).ok_or(Error::Io)
    }

    fn skip(&mut self, length: usize) -> gimli::Result<()> {
        self.start += self.checked(length)?;
        Ok(())
    }

    fn split(&mut self, length: usize) -> gimli::Result<Self> {
        let head = self.part(0, length as u64);
        self.skip(length).map(|()| head)
    }

    fn to_slice(&self) -> gimli::Result<Cow<'_, [u8]>> {
        let mut bytes = vec![0; self.len().min(LONGEST as usize)];
        let is_read = self.fill(0, &mut bytes);
        is_read.then_some(bytes.into()).ok_or(Error::Io)
    }

    fn to_string(&self) -> gimli::Result<Cow<'_, str>> {
        let text = String::from_utf8(self.to_slice()?.into_owned());
        text.map(Cow::Owned).map_err(|_| Error::BadUtf8)
    }

    fn to_string_lossy(&self) -> gimli::Result<Cow<'_, str>> {
        Ok(String::from_utf8_lossy(&self.to_slice()?)
            .into_owned()
            .into())
    }

    fn read_slice(&mut self, buffer: &mut [u8]) -> gimli::Result<()> {
        if !self.fill(0, buffer) {
            return Err(Error::UnexpectedEof(self.offset_id()));
        }
        self.start += buffer.len() as u64;
        Ok(())
    }
}
