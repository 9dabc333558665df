//! Which object a thread works for, and which one it waits for. A wait records nothing: the kernel
//! knows the address that a thread sleeps on, and that lies inside the object.

use std::collections::BTreeMap;
use std::ops::Range;

use super::{Kind, listing};
use crate::sync::Event;

/// An object's id, kind and name.
pub(crate) type Object = (u64, Kind, String);

/// The census at one moment, by address. It takes no lock but the census's own.
#[derive(Default)]
pub(crate) struct Activity {
    objects: BTreeMap<usize, (usize, Object)>,
    threads: BTreeMap<u32, [usize; 2]>,
}

pub(crate) fn extent<T: ?Sized>(value: &T) -> Range<usize> {
    let start = std::ptr::from_ref(value).addr();
    start..start + size_of_val(value)
}

impl Activity {
    pub(crate) fn now() -> Self {
        let mut activity = Self::default();
        for entry in listing::snapshot() {
            if let Some(role) = entry.object.role() {
                let (id, addresses) = role.read();
                activity.threads.insert(id, addresses);
                continue;
            }
            for part in entry
                .object
                .part()
                .into_iter()
                .chain([extent(&*entry.object)])
            {
                let object = (entry.id, entry.kind, entry.name.clone());
                activity.objects.insert(part.start, (part.end, object));
            }
        }
        activity
    }

    fn at(&self, address: usize) -> Option<&Object> {
        let (_, (end, object)) = self.objects.range(..=address).next_back()?;
        (address < *end).then_some(object)
    }

    /// Whether the census lists that thread, as it does all that run the user's work.
    pub(crate) fn lists(&self, thread: u32) -> bool {
        self.threads.contains_key(&thread)
    }

    pub(crate) fn works_for(&self, thread: u32) -> Option<&Object> {
        self.threads
            .get(&thread)?
            .iter()
            .find_map(|&it| self.at(it))
    }

    /// What a thread that sleeps on the futex at this address waits for.
    pub(crate) fn waits_for(&self, futex: usize) -> Option<&Object> {
        self.at(futex)
            .or_else(|| self.at(Event::owner_behind(futex)?))
    }
}
