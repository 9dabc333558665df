//! Strings, bytes and dicts. An address that holds no live object of that type gives `None`.

use super::layout::Layout;
use crate::inspect::bounds::{NAME_LIMIT, name_from};
use crate::os::own_memory::{self, Plain};

// From the end of the object's header.
pub const SIZE: u64 = 0;
const TYPE_NAME: u64 = 8;
const TYPE_FLAGS: u64 = 152;
const BYTES_DATA: u64 = 16;
const DICT_KEYS: u64 = 16;

const IS_BYTES: u64 = 1 << 27;
const IS_STRING: u64 = 1 << 28;
const IS_DICT: u64 = 1 << 29;
const LONGEST_BYTES: u64 = 4 << 20;
const MOST_ENTRIES: u64 = 1 << 16;

/// The type of the object that starts with these bytes, unless it has been freed.
pub fn live_type(layout: &Layout, head: &[u8]) -> Option<u64> {
    let is_live = match layout.free_threaded {
        // The owning thread's count, and the other threads', whose two low bits are a state.
        Some(_) => u32::at(head, 12)? != 0 || i64::at(head, 16)? >> 2 > 0,
        // Once freed it is 0, or a pointer of the allocator's. From 3.14 its top holds flags.
        None => u64::at(head, 0).is_some_and(|it| it != 0 && !(1 << 32..1 << 48).contains(&it)),
    };
    u64::at(head, layout.object_size - 8).filter(|_| is_live)
}

pub fn type_of(layout: &Layout, object: u64) -> Option<u64> {
    let mut head = [0; 32];
    let length = own_memory::read(object, &mut head[..layout.object_size as usize]);
    live_type(layout, &head[..length])
}

/// The pointer or the size that lies `offset` past the object's header.
pub fn field(layout: &Layout, object: u64, offset: u64) -> Option<u64> {
    word(object, layout.object_size + offset)
}

pub fn type_flags(layout: &Layout, object: u64) -> Option<u64> {
    field(layout, type_of(layout, object)?, TYPE_FLAGS)
}

/// Where the object's header ends, if its type has that flag.
fn body(layout: &Layout, object: u64, flag: u64) -> Option<u64> {
    (type_flags(layout, object)? & flag != 0).then(|| object + layout.object_size)
}

pub fn is_code_type(layout: &Layout, kind: u64) -> bool {
    field(layout, kind, TYPE_NAME).and_then(own_memory::get) == Some(*b"code\0")
}

fn block(address: u64, length: u64) -> Option<Vec<u8>> {
    let mut bytes = vec![0; length as usize];
    (own_memory::read(address, &mut bytes) == bytes.len()).then_some(bytes)
}

pub fn bytes(layout: &Layout, object: u64) -> Option<Vec<u8>> {
    let body = body(layout, object, IS_BYTES)?;
    block(body + BYTES_DATA, word(body, SIZE)?.min(LONGEST_BYTES))
}

pub fn string(layout: &Layout, object: u64) -> Option<String> {
    let [length, _hash, state] = own_memory::get::<[u64; 3]>(body(layout, object, IS_STRING)?)?;
    // With no GIL, the two bits of `interned` are a byte.
    let state = state >> layout.free_threaded.map_or(0, |_| 6);
    let (width, is_compact, is_ascii) = (state >> 2 & 7, state & 32 != 0, state & 64 != 0);
    let data = match (is_compact, is_ascii) {
        (true, true) => object + layout.ascii_size,
        (true, false) => object + layout.unicode_size,
        (false, _) => word(object, layout.unicode_size)?,
    };
    matches!(width, 1 | 2 | 4).then_some(())?;
    let units = block(data, length.min(NAME_LIMIT as u64 + 1) * width)?;
    let text = units.chunks(width as usize).map(|unit| {
        let point = (unit.iter().rev()).fold(0, |point, &byte| point << 8 | u32::from(byte));
        char::from_u32(point).unwrap_or(char::REPLACEMENT_CHARACTER)
    });
    Some(name_from(text.collect::<String>().as_bytes()))
}

pub struct Entry {
    /// Known unless all the dict's keys are strings.
    pub hash: Option<u64>,
    pub key: u64,
    pub value: u64,
}

pub fn entries(layout: &Layout, dict: u64) -> Option<Vec<Entry>> {
    let [keys, values] = own_memory::get::<[u64; 2]>(body(layout, dict, IS_DICT)? + DICT_KEYS)?;
    split_entries(layout, keys, values)
}

/// The entries of a table of keys, which has the values too unless `values` points to them.
pub fn split_entries(layout: &Layout, keys: u64, values: u64) -> Option<Vec<Entry>> {
    let head = own_memory::get::<[u64; 5]>(keys)?;
    let (start, count, has_hashes) = if layout.minor == 10 {
        let slots = head[1].min(u32::MAX.into());
        let width = [0xff, 0xffff].iter().filter(|&&it| slots > it).count();
        (40 + (slots << width), head[4], true)
    } else {
        let [_, index_bits, kind, ..] = head[1].to_ne_bytes();
        (32 + (1 << index_bits.min(32)), head[3], kind == 0)
    };
    let size = if has_hashes { 24 } else { 16 };
    let table = block(keys + start, count.min(MOST_ENTRIES) * size)?;
    let values_start = if layout.minor >= 13 { 8 } else { 0 };
    let entries = (table.chunks(size as usize).zip(0..)).filter_map(|(entry, index)| {
        let [key, value] = <[u64; 2]>::at(entry, size - 16)?;
        let value = match values {
            0 => value,
            _ => word(values, values_start + 8 * index)?,
        };
        let hash = u64::at(entry, 0).filter(|_| has_hashes);
        (value != 0).then_some(Entry { hash, key, value })
    });
    Some(entries.collect())
}

pub fn find(layout: &Layout, entries: &[Entry], key: &str) -> Option<u64> {
    let is_it = |entry: &&Entry| {
        field(layout, entry.key, SIZE) == Some(key.len() as u64)
            && string(layout, entry.key).as_deref() == Some(key)
    };
    entries.iter().find(is_it).map(|entry| entry.value)
}

/// The pointer or the size at `offset` in the struct at `address`.
pub fn word(address: u64, offset: u64) -> Option<u64> {
    own_memory::get(address.checked_add(offset)?)
}
