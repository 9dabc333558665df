//! What has been learnt so far. It makes a snapshot at any moment, so a step that never returns
//! costs only what that step would have added.

use super::native::Names;
use super::snapshot::{Cut, Frame, Gap, Language, Snapshot, Stack, State, Thread};
use super::tasks::Task;

#[derive(Default)]
pub struct Findings {
    pub python: Option<String>,
    /// Those to keep come first.
    pub threads: Vec<Seen>,
    pub names: Names,
    pub gaps: Vec<Gap>,
}

/// A thread whose native frames are not named yet.
#[derive(Clone)]
pub struct Seen {
    pub task: Task,
    /// All but its frames and what the task says.
    pub thread: Thread,
    pub calls: Vec<Call>,
}

#[derive(Clone)]
pub enum Call {
    Python(Frame),
    Native(u64),
}

/// Leaves at most `most` frames. It takes them from the middle, and widens an earlier `cut`.
pub fn cut_middle<T>(frames: &mut Vec<T>, cut: &mut Option<Cut>, most: usize) {
    let excess = frames.len().saturating_sub(most);
    if excess > 0 {
        let (earlier_at, earlier) = cut.map_or((most / 4, 0), |it| (it.at as usize, it.frames));
        let at = (most / 4).clamp(earlier_at.saturating_sub(excess), earlier_at);
        frames.drain(at..at + excess);
        *cut = Some(Cut {
            at: at as u32,
            frames: earlier + excess as u32,
        });
    }
}

impl Findings {
    pub fn to_snapshot(&self, max_threads: usize, max_frames: usize) -> Snapshot {
        let kept = self.threads.iter().take(max_threads);
        let mut threads: Vec<_> = kept.map(|it| self.thread(it, max_frames)).collect();
        threads.sort_by_key(|it| (!it.is_main, it.id));
        Snapshot {
            pid: std::process::id(),
            python: self.python.clone(),
            threads_cut: (self.threads.len() - threads.len()) as u32,
            threads,
            gaps: self.gaps.clone(),
        }
    }

    fn thread(&self, seen: &Seen, max_frames: usize) -> Thread {
        let mut thread = seen.thread.clone();
        (thread.state, thread.cpu_ns) = (seen.task.state, seen.task.cpu_ns);
        if thread.is_caller {
            // It sleeps only to wait for this.
            (thread.state, thread.sleeps_in) = (State::Running, None);
        }
        let Stack { frames, cut, .. } = &mut thread.stack;
        let cut_at = cut.map(|it| it.at as usize);
        for (index, call) in seen.calls.iter().enumerate() {
            if let Some(cut) = cut.as_mut().filter(|_| cut_at == Some(index)) {
                cut.at = frames.len() as u32;
            }
            match call {
                Call::Python(frame) => frames.push(frame.clone()),
                Call::Native(address) => match self.names.get(address) {
                    Some(named) => frames.extend_from_slice(named),
                    None => frames.push(outside_any_module()),
                },
            }
        }
        cut_middle(frames, cut, max_frames);
        thread
    }
}

/// Code that was generated at run time. Its address would differ from process to process.
pub fn outside_any_module() -> Frame {
    Frame {
        file: None,
        line: None,
        function: "?".to_owned(),
        module: None,
        language: Language::Native,
        is_library: true,
    }
}
