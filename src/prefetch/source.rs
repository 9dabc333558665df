//! Where a prefetcher or a map gets its items. A source is read by one thread at a time, closed
//! once, and interrupted at most once, never during or after its close.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use crate::queue::{Consumer, Release};
use crate::sync::{AtomicBool, Event, Mutex, clean_up, contain, lock};
use crate::{Deadline, Result};

type Callback = Box<dyn FnOnce() + Send>;

/// What a source does on the thread that reads it.
pub(crate) trait Reader<T>: Send {
    /// The next item, or `None` at the end of the epoch.
    fn next(&mut self) -> Result<Option<T>>;

    /// Whether [`Reader::restart`] is worth calling.
    fn has_epochs(&self) -> bool {
        false
    }

    /// Starts the next epoch, and returns whether there is one.
    fn restart(&mut self) -> Result<bool> {
        Ok(false)
    }
}

impl<T, F: FnMut() -> Result<Option<T>> + Send> Reader<T> for F {
    fn next(&mut self) -> Result<Option<T>> {
        self()
    }
}

struct Epochs<F, I> {
    open: F,
    epoch: u64,
    items: Option<I>,
}

impl<F, E, I> Reader<I::Item> for Epochs<F, I>
where
    F: FnMut(u64) -> Option<E> + Send,
    E: IntoIterator<IntoIter = I>,
    I: Iterator + Send,
{
    fn next(&mut self) -> Result<Option<I::Item>> {
        if self.epoch == 0 {
            self.restart()?;
        }
        Ok(self.items.as_mut().and_then(Iterator::next))
    }

    fn has_epochs(&self) -> bool {
        self.items.is_some()
    }

    fn restart(&mut self) -> Result<bool> {
        self.items = None;
        self.items = (self.open)(self.epoch).map(E::into_iter);
        self.epoch += 1;
        Ok(self.items.is_some())
    }
}

/// A stream of items for a prefetcher or a map. An error or a panic in it reaches the consumer as
/// [`crate::Status::Failed`], after the items before it.
pub struct Source<T> {
    reader: Box<dyn Reader<T>>,
    close: Option<Callback>,
    pub(crate) interrupt: Arc<Interrupt>,
    pub(crate) release: Release<T>,
}

impl<T> Source<T> {
    /// The items of an iterator.
    pub fn new(items: impl IntoIterator<Item = T, IntoIter: Send + 'static>) -> Self {
        let mut items = items.into_iter();
        Self::from_fn(move || Ok(items.next()))
    }

    /// The items of an iterator that can fail, such as another prefetcher or map.
    pub fn fallible(items: impl IntoIterator<Item = Result<T>, IntoIter: Send + 'static>) -> Self {
        let mut items = items.into_iter();
        Self::from_fn(move || items.next().transpose())
    }

    /// What `next` returns, until that is `None` or an error.
    pub fn from_fn(next: impl FnMut() -> Result<Option<T>> + Send + 'static) -> Self {
        Self::from_reader(next, Release::DROP)
    }

    /// The items of `open(0)`, `open(1)` and so on, until it returns `None`. A prefetcher reads on
    /// across the ends of the epochs; a map reads only the first.
    pub fn epochs<E>(open: impl FnMut(u64) -> Option<E> + Send + 'static) -> Self
    where
        E: IntoIterator<Item = T, IntoIter: Send + 'static>,
    {
        let (epoch, items) = (0, None);
        Self::from_reader(Epochs { open, epoch, items }, Release::DROP)
    }

    pub(crate) fn from_reader(reader: impl Reader<T> + 'static, release: Release<T>) -> Self {
        Self {
            reader: Box::new(reader),
            close: None,
            interrupt: Arc::default(),
            release,
        }
    }

    /// Sets what frees the source from a blocking read when it is cancelled. It runs on the thread
    /// that cancels, perhaps just before the read starts, and must not block.
    pub fn on_interrupt(self, interrupt: impl FnOnce() + Send + 'static) -> Self {
        let earlier = lock(&self.interrupt.callback).replace(Box::new(interrupt));
        drop(earlier);
        self
    }

    /// Sets what runs once after the last read, on the source's own thread where it has one.
    pub fn on_close(mut self, close: impl FnOnce() + Send + 'static) -> Self {
        self.close = Some(Box::new(close));
        self
    }

    #[inline]
    pub(crate) fn read(&mut self) -> Result<Option<T>> {
        contain(|| self.reader.next())
    }

    pub(crate) fn has_epochs(&self) -> bool {
        self.reader.has_epochs()
    }

    pub(crate) fn restart(&mut self) -> Result<bool> {
        contain(|| self.reader.restart())
    }

    pub(crate) fn close(mut self) -> Result<()> {
        self.interrupt.disarm();
        let closed = contain(|| {
            self.close.take().into_iter().for_each(|close| close());
            Ok(())
        });
        clean_up(|| drop(self));
        closed
    }
}

/// A queue as a source. Cancelling whatever reads it cancels the queue.
impl<T: Send + 'static> From<Consumer<T>> for Source<T> {
    fn from(consumer: Consumer<T>) -> Self {
        let cancel = consumer.canceller();
        Self::fallible(consumer).on_interrupt(cancel)
    }
}

#[derive(Default)]
pub(crate) struct Interrupt {
    callback: Mutex<Option<Callback>>,
    is_running: AtomicBool,
    returned: Event,
}

impl Interrupt {
    pub(crate) fn fire(&self) {
        let mut armed = lock(&self.callback);
        let Some(callback) = armed.take() else { return };
        self.is_running.store(true, SeqCst);
        drop(armed);
        clean_up(callback);
        self.is_running.store(false, SeqCst);
        self.returned.notify_all();
    }

    fn disarm(&self) {
        let unused = lock(&self.callback).take();
        clean_up(|| drop(unused));
        self.returned
            .sleep(Deadline::Never, || !self.is_running.load(SeqCst));
    }
}
