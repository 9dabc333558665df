//! The names that `threading` has for its threads. They are the only attribute that is read.

use std::collections::BTreeMap;

use super::layout::Layout;
use super::objects::{self, Entry, field, word};

// From the end of the object's header.
const MODULE_DICT: u64 = 0;
const TYPE_BASIC_SIZE: u64 = 16;
const TYPE_DICT_OFFSET: u64 = 272;

const HAS_INLINE_VALUES: u64 = 1 << 2;

/// `threading._active`: the `Thread` objects by their `pthread_t`, which is its own hash.
pub fn thread_objects(layout: &Layout, interpreter: u64) -> Option<BTreeMap<u64, u64>> {
    let item = |dict, key| objects::find(layout, &objects::entries(layout, dict)?, key);
    let threading = item(word(interpreter, layout.interpreter_modules)?, "threading")?;
    let active = item(field(layout, threading, MODULE_DICT)?, "_active")?;
    let read = || -> Option<BTreeMap<_, _>> {
        let entries = objects::entries(layout, active)?.into_iter();
        entries.map(|it| Some((it.hash?, it.value))).collect()
    };
    // A thread that starts meanwhile may move the table.
    let twice = || read().filter(|first| read().as_ref() == Some(first));
    (0..4).find_map(|_| twice()).or_else(read)
}

pub fn name_of(layout: &Layout, thread: u64) -> Option<String> {
    let find = || objects::find(layout, &attributes(layout, thread)?, "_name");
    let object = find()?;
    // Had it been freed meanwhile, any other string could have taken its place.
    objects::string(layout, object).filter(|_| find() == Some(object))
}

fn attributes(layout: &Layout, object: u64) -> Option<Vec<Entry>> {
    let flags = objects::type_flags(layout, object)?;
    let kind = objects::type_of(layout, object)?;
    let before = |bytes: u64| word(object.checked_sub(bytes)?, 0);
    let (dict, values) = match layout.minor {
        10 => (word(object, field(layout, kind, TYPE_DICT_OFFSET)?)?, None),
        11 => (before(24)?, before(32)),
        12 => match before(24)? {
            tagged if tagged & 1 == 1 => (0, tagged.checked_add(1)),
            dict => (dict, None),
        },
        _ => {
            let values = object.checked_add(field(layout, kind, TYPE_BASIC_SIZE)?);
            (
                // With no GIL, the collector keeps no links in front of an object.
                before(layout.free_threaded.map_or(24, |_| 8))?,
                values.filter(|_| flags & HAS_INLINE_VALUES != 0),
            )
        }
    };
    match dict {
        0 => objects::split_entries(layout, word(kind, layout.type_shared_keys)?, values?),
        _ => objects::entries(layout, dict),
    }
}
