//! Loom tries the orders in which the real queue's threads can run, and finds lost wake-ups as
//! deadlocks. Each model has a patch in tests/rust/mutations/ that makes it fail.

use std::sync::Arc;

use loom::thread::spawn;

use super::{Options, bounded};
use crate::sync::check_orders;
use crate::{Error, Status};

fn status<T>(result: Result<T, impl Into<Error>>) -> Result<T, Status> {
    result.map_err(|error| error.into().status())
}

#[test]
fn loom_put_and_get_wake_each_other() {
    check_orders(|| {
        let (producer, consumer) = bounded(1).unwrap();
        let writer = spawn(move || (producer.put(1).and_then(|()| producer.put(2)), producer));
        assert_eq!(
            (status(consumer.get()), status(consumer.get())),
            (Ok(1), Ok(2))
        );
        writer.join().unwrap().0.unwrap();
    });
}

#[test]
fn loom_cancel_wakes_every_get() {
    check_orders(|| {
        let (producer, consumer) = bounded::<u8>(1).unwrap();
        let consumer = Arc::new(consumer);
        let readers =
            [consumer.clone(), consumer.clone()].map(|own| spawn(move || status(own.get())));
        producer.cancel().unwrap();
        for reader in readers {
            assert_eq!(reader.join().unwrap(), Err(Status::Cancelled));
        }
    });
}

#[test]
fn loom_cancel_wakes_a_put() {
    check_orders(|| {
        let (producer, consumer) = bounded(1).unwrap();
        producer.put(1).unwrap();
        let writer = spawn(move || status(producer.put(2)));
        consumer.cancel().unwrap();
        assert_eq!(writer.join().unwrap(), Err(Status::Cancelled));
    });
}

#[test]
fn loom_last_consumer_leaves_no_item() {
    check_orders(|| {
        let (producer, consumer) = bounded(1).unwrap();
        let item = Arc::new(());
        let own = item.clone();
        let writer = spawn(move || (status(producer.put(own)), producer));
        drop(consumer);
        let _producer_lives = writer.join().unwrap();
        assert_eq!(Arc::strong_count(&item), 1);
    });
}

#[test]
fn loom_last_producer_ends_the_stream() {
    check_orders(|| {
        let (producer, consumer) = bounded(1).unwrap();
        let another = producer.clone();
        let writer = spawn(move || another.put(1).unwrap());
        drop(producer);
        assert_eq!(
            (status(consumer.get()), status(consumer.get())),
            (Ok(1), Err(Status::Closed))
        );
        writer.join().unwrap();
    });
}

#[test]
fn loom_close_loses_no_accepted_item() {
    check_orders(|| {
        let (producer, consumer) = bounded(1).unwrap();
        let another = producer.clone();
        let writer = spawn(move || status(another.put(())));
        producer.close().unwrap();
        assert_eq!(status(consumer.get()), writer.join().unwrap());
    });
}

#[test]
fn loom_growing_wakes_a_put() {
    check_orders(|| {
        let options = Options::new().capacity(1).resizable(true);
        let (producer, consumer) = options.open().unwrap();
        producer.put(1).unwrap();
        let another = producer.clone();
        let writer = spawn(move || status(another.put(2)));
        producer.set_capacity(2).unwrap();
        assert_eq!((writer.join().unwrap(), consumer.len()), (Ok(()), 2));
    });
}
