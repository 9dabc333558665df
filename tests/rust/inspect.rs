//! A snapshot says which stage each thread waits for, and which it works for.

use std::sync::Mutex;

use unhang::inspect::{self, Native, Options, Stage, Thread};
use unhang::pool::{self, MapOptions};
use unhang::prefetch::{self, Source};
use unhang::queue;

use crate::support::{Latch, PATIENTLY, scenario, until};

fn threads() -> Vec<Thread> {
    let options = Options {
        native: Native::None,
        timeout: PATIENTLY,
        ..Options::default()
    };
    inspect::snapshot(&options).threads
}

/// "NAME: WORKS FOR, WAITS FOR", for each thread that does either.
fn roles() -> Vec<String> {
    let show = |it: &Option<Stage>| {
        it.as_ref()
            .map_or("-".into(), |it| format!("{} {}", it.kind, it.name))
    };
    let involved = threads()
        .into_iter()
        .filter(|it| it.works_for.is_some() || it.waits_for.is_some());
    let mut roles: Vec<_> = involved
        .inspect(|it| assert!(!it.is_housekeeping))
        .map(|it| {
            format!(
                "{}: {}, {}",
                it.name,
                show(&it.works_for),
                show(&it.waits_for)
            )
        })
        .collect();
    roles.sort();
    roles
}

#[test]
fn a_chain_of_stages_can_be_followed_to_the_thread_that_holds_it_up() {
    scenario(|| {
        let latch = Latch::default();
        let pool = |name| pool::Options::new().name(name).workers(1).start().unwrap();
        let (decoders, savers, _idle) = (pool("decoders"), pool("savers"), pool("idle"));
        let (paths, unread) = queue::Options::new().name("paths").open::<u8>().unwrap();
        let held = latch.clone();
        let decode = move |item| {
            held.wait();
            Ok(item)
        };
        paths.put(1).unwrap();
        let map = MapOptions::new().name("decode").source_thread(true);
        let map = map
            .start(&decoders, Source::fallible(unread), decode)
            .unwrap();
        let batches = prefetch::Options::new().name("batches");
        let batches = Mutex::new(batches.start(Source::fallible(map)).unwrap());
        let held = latch.clone();
        let save = savers
            .submit(move || {
                held.wait();
                Ok(())
            })
            .unwrap();

        std::thread::scope(|scope| {
            let named = |name: &str| std::thread::Builder::new().name(name.into());
            let train = || _ = batches.lock().unwrap().next();
            named("trainer").spawn_scoped(scope, train).unwrap();
            named("saver")
                .spawn_scoped(scope, || save.wait(PATIENTLY))
                .unwrap();
            let expected = [
                "batches: prefetch batches, map decode",
                "decode-source: map decode, queue paths",
                "decoders-0: map decode, -",
                "idle-0: pool idle, pool idle",
                "saver: -, pool savers",
                "savers-0: pool savers, -",
                "trainer: -, prefetch batches",
            ];
            until(|| roles() == expected);
            latch.open();
        });
        until(|| roles().contains(&"decoders-0: pool decoders, pool decoders".into()));
        drop(paths);
    });
}
