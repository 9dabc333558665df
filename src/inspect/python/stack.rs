//! Follows one thread's frames, and tells a stack that was real from one that is torn.

use std::collections::BTreeMap;
use std::rc::Rc;

use super::code::{self, Place, Torn};
use super::layout::{CurrentFrame, Layout};
use super::objects::word;
use crate::inspect::bounds::DEEPEST;
use crate::inspect::snapshot::Frame;
use crate::os::own_memory::{self, Plain};

/// How often the stack of a running thread is walked.
const WALKS: usize = 9;
const OWNED_BY_GENERATOR: u8 = 1;
/// From this owner on, a frame only marks a call from C.
const OWNED_BY_C: u8 = 3;

#[derive(Clone, Default, PartialEq)]
pub struct PythonStack {
    /// Outermost first.
    pub frames: Vec<Rc<Frame>>,
    pub lacks_outer_frames: bool,
    pub is_torn: bool,
    /// An address in the native frame that runs the innermost of them.
    pub native_boundary: Option<u64>,
}

pub struct Walker {
    layout: Layout,
    known: BTreeMap<Place, Option<Rc<Frame>>>,
}

impl Walker {
    pub fn new(layout: Layout) -> Self {
        let known = BTreeMap::new();
        Self { layout, known }
    }

    /// The stack of the thread state at `thread`. It is exact unless the thread `has_run`.
    pub fn stack(&mut self, thread: u64, has_run: impl Fn() -> bool) -> PythonStack {
        let mut walks = Vec::from_iter(self.walk(thread).ok());
        if has_run() {
            walks.extend((1..WALKS).filter_map(|_| self.walk(thread).ok()));
            return agreed(walks);
        }
        walks.pop().unwrap_or_else(|| agreed(walks))
    }

    /// Whether the thread's outermost `<module>` starts at line 1, if it is in one.
    pub fn starts_at_line_1(&self, thread: u64) -> Result<Option<bool>, Torn> {
        let (places, _) = self.places(thread).ok_or(Torn)?;
        for &place in places.iter().rev().take(8) {
            if code::describe(&self.layout, place)?.is_some_and(|it| it.function == "<module>") {
                let first_line = own_memory::get::<i32>(place.code + self.layout.code_first_line);
                return Ok(Some(first_line == Some(1)));
            }
        }
        Ok(None)
    }

    fn walk(&mut self, thread: u64) -> Result<PythonStack, Torn> {
        // The pointers come first, as they are what changes fastest.
        let (places, mut stack) = self.places(thread).ok_or(Torn)?;
        for place in places.into_iter().rev() {
            if !self.known.contains_key(&place) {
                let frame = code::describe(&self.layout, place)?;
                self.known.insert(place, frame.map(Rc::new));
            }
            stack.frames.extend(self.known[&place].clone());
        }
        Ok(stack)
    }

    fn places(&self, thread: u64) -> Option<(Vec<Place>, PythonStack)> {
        let layout = &self.layout;
        let (mut places, mut stack) = (Vec::new(), PythonStack::default());
        stack.native_boundary = layout.thread_cframe.and_then(|it| word(thread, it));
        let mut frame = match layout.current_frame {
            CurrentFrame::InThread(offset) => word(thread, offset)?,
            CurrentFrame::InCFrame(offset) => word(stack.native_boundary?, offset)?,
        };
        // A loop is noticed when the walk comes back to where it was at the last power of two.
        let (mut landmark, mut steps) = (0, 0usize);
        let mut owner = OWNED_BY_C;
        while frame != 0 && places.len() < DEEPEST {
            (frame != landmark && steps < 4 * DEEPEST).then_some(())?;
            steps += 1;
            if steps.is_power_of_two() {
                landmark = frame;
            }
            let mut head = [0; 128];
            let length = own_memory::read(frame, &mut head);
            let head = &head[..length];
            owner = (layout.frame_owner).map_or(Some(0), |it| u8::at(head, it))?;
            if owner >= OWNED_BY_C {
                stack.native_boundary.get_or_insert(frame);
            } else {
                places.push(Place {
                    // From 3.14 the low bits are a tag.
                    code: u64::at(head, layout.frame_code)? & !3,
                    instruction: match layout.code_instructions {
                        Some(_) => i64::at(head, layout.frame_instruction)?,
                        None => i32::at(head, layout.frame_instruction)?.into(),
                    },
                    copy: (layout.free_threaded)
                        .map_or(Some(0), |it| u32::at(head, it.frame_copy))?,
                    is_generator: owner == OWNED_BY_GENERATOR,
                });
            }
            frame = u64::at(head, layout.frame_previous)?;
        }
        stack.lacks_outer_frames = frame != 0;
        // From 3.12 every stack starts with a call from C. A generator that is yielding has none.
        (layout.minor < 12 || owner >= OWNED_BY_C || frame != 0).then_some((places, stack))
    }
}

/// A stack that was seen twice, but for its last line. Failing that, the frames that all share.
fn agreed(mut walks: Vec<PythonStack>) -> PythonStack {
    // A generator that yields under a walk seems to have no caller, so the deepest has the root.
    let deepest = walks.iter().max_by_key(|it| it.frames.len());
    let root = deepest.and_then(|it| it.frames.first().cloned());
    let same_call = |a: &Rc<Frame>, b: &Rc<Frame>| (&a.function, &a.file) == (&b.function, &b.file);
    if let Some(root) = root {
        walks.retain(|it| it.frames.first().is_some_and(|it| same_call(it, &root)));
    }
    let shared = |a: &PythonStack, b: &PythonStack| {
        let pairs = || a.frames.iter().zip(&b.frames);
        let equal = pairs().take_while(|(a, b)| a == b).count();
        equal + usize::from(pairs().nth(equal).is_some_and(|(a, b)| same_call(a, b)))
    };
    let agree =
        |a: &PythonStack, b: &PythonStack| shared(a, b) == a.frames.len().max(b.frames.len());
    let is_seen_again = |&at: &usize| walks[at + 1..].iter().any(|it| agree(&walks[at], it));
    if let Some(at) = (0..walks.len()).find(is_seen_again) {
        return walks.swap_remove(at);
    }
    let mut stack = walks.pop().unwrap_or_default();
    let depth = walks.iter().map(|it| shared(&stack, it)).min();
    stack.frames.truncate(depth.unwrap_or(0));
    stack.is_torn = true;
    stack
}
