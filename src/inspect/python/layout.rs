//! Where each version of CPython keeps the fields that are read, on a 64-bit machine.
//!
//! From 3.13 the interpreter says so itself, in `_Py_DebugOffsets`. py-spy's crate knows these
//! layouts too, but it is a profiler of other processes, with some twenty dependencies.

use crate::os::own_memory;

/// Byte offsets, named after their struct.
#[derive(Clone, Copy)]
pub struct Layout {
    pub minor: u8,
    /// The size of `PyObject`, which ends in its type. It is twice as long with no GIL.
    pub object_size: u64,
    pub free_threaded: Option<FreeThreaded>,
    pub runtime_interpreters: u64,
    pub interpreter_next: u64,
    pub interpreter_threads: u64,
    pub interpreter_modules: u64,
    pub gil: Gil,
    pub thread_next: u64,
    pub thread_interpreter: u64,
    pub thread_pthread: u64,
    pub thread_native_id: Option<u64>,
    /// A struct on the C stack, in the innermost call of the interpreter's loop.
    pub thread_cframe: Option<u64>,
    pub current_frame: CurrentFrame,
    pub frame_previous: u64,
    pub frame_code: u64,
    pub frame_instruction: u64,
    pub frame_owner: Option<u64>,
    pub code_file: u64,
    pub code_name: u64,
    pub code_first_line: u64,
    pub code_lines: u64,
    /// Before 3.11 the instructions are another object, and a frame holds an index.
    pub code_instructions: Option<u64>,
    pub ascii_size: u64,
    pub unicode_size: u64,
    pub type_shared_keys: u64,
}

/// With no GIL, each thread runs its own copy of a code object's instructions.
#[derive(Clone, Copy)]
pub struct FreeThreaded {
    pub frame_copy: u64,
    pub code_copies: u64,
}

#[derive(Clone, Copy)]
pub enum Gil {
    InRuntime(u64),
    BehindInterpreter(u64),
}

#[derive(Clone, Copy)]
pub enum CurrentFrame {
    InThread(u64),
    InCFrame(u64),
}

const V3_10: Layout = Layout {
    minor: 10,
    object_size: 16,
    free_threaded: None,
    runtime_interpreters: 32,
    interpreter_next: 0,
    interpreter_threads: 8,
    interpreter_modules: 856,
    gil: Gil::InRuntime(352),
    thread_next: 8,
    thread_interpreter: 16,
    thread_pthread: 176,
    thread_native_id: None,
    thread_cframe: Some(48),
    current_frame: CurrentFrame::InThread(24),
    frame_previous: 24,
    frame_code: 32,
    frame_instruction: 96,
    frame_owner: None,
    code_file: 104,
    code_name: 112,
    code_first_line: 40,
    code_lines: 120,
    code_instructions: None,
    ascii_size: 48,
    unicode_size: 72,
    type_shared_keys: 0,
};

const V3_11: Layout = Layout {
    minor: 11,
    runtime_interpreters: 40,
    interpreter_threads: 16,
    interpreter_modules: 888,
    gil: Gil::InRuntime(360),
    thread_pthread: 152,
    thread_native_id: Some(160),
    thread_cframe: Some(56),
    current_frame: CurrentFrame::InCFrame(8),
    frame_previous: 48,
    frame_instruction: 56,
    frame_owner: Some(69),
    code_file: 112,
    code_name: 120,
    code_first_line: 72,
    code_lines: 136,
    code_instructions: Some(184),
    type_shared_keys: 872,
    ..V3_10
};

const V3_12: Layout = Layout {
    minor: 12,
    interpreter_threads: 72,
    interpreter_modules: 944,
    gil: Gil::BehindInterpreter(384),
    thread_pthread: 136,
    thread_native_id: Some(144),
    current_frame: CurrentFrame::InCFrame(0),
    frame_previous: 8,
    frame_code: 0,
    frame_owner: Some(70),
    code_first_line: 68,
    code_instructions: Some(192),
    ascii_size: 40,
    unicode_size: 56,
    type_shared_keys: 880,
    ..V3_11
};

impl Layout {
    /// The layout of Python 3.`minor`, whose `_PyRuntime` is at `runtime`, or why there is none.
    pub fn of(minor: u8, runtime: u64) -> Result<Self, &'static str> {
        // `_Py_DebugOffsets` changes too. These count words: to the interpreter's `imports_modules`,
        // to the thread's section and its `thread_id`, and to the frame's and the code's sections.
        let ([modules, thread, pthread, frame, code], type_shared_keys) = match minor {
            10 => return Ok(V3_10),
            11 => return Ok(V3_11),
            12 => return Ok(V3_12),
            13 => ([11, 19, 24, 28, 34], 880),
            14 => ([12, 22, 27, 31, 39], 880),
            15 => ([12, 22, 30, 39, 47], 888),
            _ => return Err("only 3.10 to 3.15 can be read"),
        };
        let told = own_memory::get::<[u64; 64]>(runtime);
        let told = (told.filter(|told| told[0].to_ne_bytes() == *b"xdebugpy")).ok_or(MISMATCH)?;
        if told[2] != 0 && minor != 14 {
            return Err("of the free-threaded builds, only 3.14 can be read");
        }
        // So that no sum of an offset and a checked address overflows.
        let told = told.map(|offset| offset & 0xff_ffff);
        let free_threaded = (told[2] != 0).then(|| FreeThreaded {
            frame_copy: told[frame + 7],
            code_copies: told[code + 10],
        });
        let longer = free_threaded.map_or(0, |_| 16);
        Ok(Self {
            minor,
            object_size: V3_12.object_size + longer,
            free_threaded,
            runtime_interpreters: told[5],
            interpreter_next: told[8],
            interpreter_threads: told[9],
            interpreter_modules: told[modules],
            gil: Gil::BehindInterpreter(told[modules + 3]),
            thread_next: told[thread + 2],
            thread_interpreter: told[thread + 3],
            current_frame: CurrentFrame::InThread(told[thread + 4]),
            thread_pthread: told[pthread],
            thread_native_id: Some(told[pthread + 1]),
            thread_cframe: None,
            frame_previous: told[frame + 1],
            frame_code: told[frame + 2],
            frame_instruction: told[frame + 3],
            frame_owner: Some(told[frame + 5]),
            code_file: told[code + 1],
            code_name: told[code + 2],
            code_lines: told[code + 4],
            code_first_line: told[code + 5],
            code_instructions: Some(told[code + 9]),
            ascii_size: V3_12.ascii_size + longer,
            unicode_size: V3_12.unicode_size + longer,
            type_shared_keys: type_shared_keys + longer,
        })
    }
}

pub const MISMATCH: &str = "its memory is not laid out as that version's";
