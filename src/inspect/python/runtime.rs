//! Finds the interpreter among the loaded modules, and lists its threads.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use once_cell::race::OnceBox;

use super::layout::{Gil, Layout, MISMATCH};
use super::names;
use super::objects::word;
use super::stack::{PythonStack, Walker};
use crate::inspect::elf::{Module, Modules};
use crate::os::{own_memory, peer_thread};

const MOST_THREADS: usize = 1 << 16;
const MOST_INTERPRETERS: usize = 1 << 10;

pub struct Python {
    runtime: u64,
    layout: Layout,
    walker: Walker,
}

/// A thread in one interpreter.
#[derive(Clone, Copy)]
pub struct ThreadState {
    address: u64,
    interpreter: u64,
    /// Its `threading.Thread`.
    object: Option<u64>,
}

/// The address of `_PyRuntime`, and the minor version. Sampling should not search for them anew.
static LOCATED: OnceBox<(u64, u8)> = OnceBox::new();

/// A version before 3.10 comes out as 0.
fn locate(modules: &Modules) -> Option<(u64, u8)> {
    let is_likely = |it: &&Module| it.is_executable || it.file_name().starts_with("libpython");
    let mut likely: Vec<_> = modules.iter().filter(is_likely).collect();
    // As for the loader, the executable's copy of a variable is the one in use.
    likely.sort_by_key(|it| !it.is_executable);
    let mut found = [None; 3];
    for module in likely {
        let names = ["_PyRuntime", "Py_Version", "PyExc_EncodingWarning"];
        let own = module.exports().map(|it| it.variables(names));
        for (found, own) in found.iter_mut().zip(own.unwrap_or_default()) {
            *found = found.or(own.map(|it| it.wrapping_add(module.bias())));
        }
    }
    let [runtime, version, new_in_3_10] = found;
    let minor = match version {
        Some(version) => (own_memory::get::<u64>(version)? >> 16) as u8,
        None => new_in_3_10.map_or(0, |_| 10),
    };
    Some((runtime?, minor))
}

impl Python {
    /// Whether [`Python::find`] can do without the modules.
    pub fn is_located() -> bool {
        LOCATED.get().is_some()
    }

    /// The version of this process's Python, if it has one, and that Python or why it is unreadable.
    pub fn find(modules: &Modules) -> Option<(String, Result<Self, &'static str>)> {
        let (runtime, minor) = LOCATED.get().copied().or_else(|| locate(modules))?;
        if minor == 0 {
            return Some(("3".to_owned(), Err("it is older than 3.10")));
        }
        LOCATED.get_or_init(|| Box::new((runtime, minor)));
        let python = Layout::of(minor, runtime).and_then(|layout| {
            let walker = Walker::new(layout);
            let mut python = Self {
                runtime,
                layout,
                walker,
            };
            python.has_that_layout().then_some(python).ok_or(MISMATCH)
        });
        Some((format!("3.{minor}"), python))
    }

    /// The frame that is known is a module's: it is called `<module>`, and starts at line 1. A
    /// program with no such frame passes, without proof, if any of its stacks can be read.
    fn has_that_layout(&mut self) -> bool {
        static IS_PROVEN: AtomicBool = AtomicBool::new(false);
        if IS_PROVEN.load(Relaxed) {
            return true;
        }
        let mut is_plausible = None;
        // The oldest thread is last, and a running one may take several tries.
        for state in self.states().iter().rev().flat_map(|it| [it; 8]) {
            match self.walker.starts_at_line_1(state.address) {
                Ok(Some(is_right)) => {
                    IS_PROVEN.store(is_right, Relaxed);
                    return is_right;
                }
                Ok(None) => is_plausible = Some(true),
                Err(_) => _ = is_plausible.get_or_insert(false),
            }
        }
        is_plausible.unwrap_or(true)
    }

    fn interpreters(&self) -> Vec<u64> {
        let first = word(self.runtime, self.layout.runtime_interpreters);
        let next = |it| word(it, self.layout.interpreter_next);
        list(first, next, MOST_INTERPRETERS).0
    }

    /// Newest first. A thread that ends under the walk breaks it, and it is tried again.
    fn states(&self) -> Vec<ThreadState> {
        let (layout, mut states) = (&self.layout, Vec::new());
        for interpreter in self.interpreters() {
            let next = |state| {
                let next = word(state, layout.thread_next);
                next.filter(|_| word(state, layout.thread_interpreter) == Some(interpreter))
            };
            let walk = || {
                list(
                    word(interpreter, layout.interpreter_threads),
                    next,
                    MOST_THREADS,
                )
            };
            let whole = (0..8).map(|_| walk()).find(|&(_, is_whole)| is_whole);
            let (addresses, _) = whole.unwrap_or_else(walk);
            states.extend(addresses.into_iter().map(|address| ThreadState {
                address,
                interpreter,
                object: None,
            }));
        }
        states
    }

    /// The states of each thread, by the kernel's id.
    pub fn threads(&self) -> BTreeMap<u32, Vec<ThreadState>> {
        let layout = &self.layout;
        let (mut threads, mut objects) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::new());
        for mut state in self.states() {
            let pthread = word(state.address, layout.thread_pthread).unwrap_or(0);
            // 3.10 has no native id, and after a fork some later versions keep the parent's.
            let native_id = || Some(word(state.address, layout.thread_native_id?)? as u32);
            let Some(id) = peer_thread::id_of(pthread).or_else(native_id) else {
                continue;
            };
            let objects = (objects.entry(state.interpreter))
                .or_insert_with(|| names::thread_objects(layout, state.interpreter));
            state.object = objects.as_ref().and_then(|it| it.get(&pthread).copied());
            threads.entry(id).or_default().push(state);
        }
        threads
    }

    pub fn holds_gil(&self, state: &ThreadState) -> bool {
        let gil = match self.layout.gil {
            Gil::InRuntime(offset) => Some(self.runtime + offset),
            Gil::BehindInterpreter(offset) => word(state.interpreter, offset),
        };
        let gil = gil.and_then(own_memory::get::<[u64; 3]>);
        gil.is_some_and(|[_, holder, locked]| holder == state.address && locked as i32 == 1)
    }

    pub fn name(&self, state: &ThreadState) -> Option<String> {
        names::name_of(&self.layout, state.object?)
    }

    /// A thread that `has_run` meanwhile gets the stack that several walks agree on.
    pub fn stack(&mut self, state: &ThreadState, has_run: impl Fn() -> bool) -> PythonStack {
        self.walker.stack(state.address, has_run)
    }
}

/// The nodes of a linked list that `next` accepts, and whether they are all of it.
fn list(mut node: Option<u64>, next: impl Fn(u64) -> Option<u64>, most: usize) -> (Vec<u64>, bool) {
    let (mut nodes, mut seen) = (Vec::new(), BTreeSet::new());
    while let Some(this) = node.filter(|&it| it != 0 && nodes.len() < most && seen.insert(it)) {
        node = next(this);
        nodes.extend(node.map(|_| this));
    }
    (nodes, node == Some(0))
}
