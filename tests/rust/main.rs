//! Queues, prefetchers, pools, maps and the registry, through the public Rust API.

mod allocation;
mod exit;
mod inspect;
mod map;
mod pool;
mod prefetch;
mod properties;
mod queue;
mod registry;
mod support;
