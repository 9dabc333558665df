//! What a binding lends of its MPI, and the rule that only one thread calls it.

use std::sync::Arc;

use crate::Result;
use crate::os::process;
use crate::rank::{self, Rank};

/// A text of MPI's name service fits in this many bytes with its NUL, in every MPI.
pub const NAME_CAPACITY: usize = 256;

/// The calls of one communicator. An error of MPI's is returned, and never fatal.
pub trait Engine: Send + Sync {
    /// Starts a nonblocking all-gather of the ranks' cards.
    fn start_gather(&self, card: &str) -> Result<()>;
    /// The cards, once that has ended.
    fn gathered(&self) -> Result<Option<Vec<String>>>;
    fn publish(&self, name: &str, text: &str) -> Result<()>;
    fn unpublish(&self, name: &str, text: &str);
    fn lookup(&self, name: &str) -> Option<String>;
    /// Has `MPI_Finalize` start with a barrier, where the launcher needs one.
    fn finalize_together(&self);
    fn finalize(&self) -> Result<()>;
    fn abort(&self, status: i32);
    /// Any thread may ask.
    fn is_finalized(&self) -> bool;
}

/// Where a communicator lies in `MPI_COMM_WORLD`.
pub struct Place {
    pub rank: u32,
    /// Each member's rank in the world, if it has one.
    pub members: Vec<Option<u32>>,
    pub world_size: u32,
}

impl Place {
    /// The local rank is the launcher's, where that agrees on the rest.
    pub fn as_rank(&self) -> Result<Rank> {
        let size = Some(self.members.len() as u32);
        let launched = rank::detect().ok();
        let launched = launched.filter(|it| (it.rank, it.world_size) == (self.rank, size));
        Rank::new(self.rank, size, launched.and_then(|it| it.local_rank))
    }
}

/// `exit` and `std::terminate` bring the hooks to any thread, so each call goes through this.
#[derive(Clone)]
pub struct Caller {
    engine: Arc<dyn Engine>,
    thread: i64,
}

impl Caller {
    pub fn this_thread(engine: Arc<dyn Engine>) -> Self {
        let thread = process::thread_id();
        Self { engine, thread }
    }

    /// The engine, if this thread may call it now.
    pub fn get(&self) -> Option<&dyn Engine> {
        (process::thread_id() == self.thread && !self.is_finalized()).then_some(&*self.engine)
    }

    pub fn is_finalized(&self) -> bool {
        self.engine.is_finalized()
    }
}
