//! Bare crossbeam-channel at the work of queues.cpp: the floor under unhang's queue.
//! benches/native.py runs it with THREADS SLOTS ITEMS, and it prints what measure.hpp does.

use std::time::{Duration, Instant};

fn cpu_time() -> Duration {
    let mut time = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: the pointer is valid for the call.
    unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

fn main() {
    let numbers: Vec<u64> = std::env::args().filter_map(|it| it.parse().ok()).collect();
    let [threads, slots, items] = numbers[..] else {
        return eprintln!("run this through benches/native.py");
    };
    let each = items / threads;
    let (sender, receiver) = crossbeam_channel::bounded(slots as usize);
    let (start, cpu_start) = (Instant::now(), cpu_time());
    let sum: u64 = std::thread::scope(|scope| {
        let start_pair = |_| {
            let (sender, receiver) = (sender.clone(), receiver.clone());
            scope.spawn(move || (1..each + 1).try_for_each(|item| sender.send(item)));
            scope.spawn(move || receiver.iter().take(each as usize).sum::<u64>())
        };
        let consumers: Vec<_> = (0..threads).map(start_pair).collect();
        consumers.into_iter().flat_map(|it| it.join()).sum()
    });
    let (wall, cpu) = (start.elapsed(), cpu_time() - cpu_start);
    assert_eq!(sum, threads * (each * (each + 1) / 2));
    let per_item = |time: Duration| time.as_nanos() as f64 / (each * threads) as f64;
    println!("{} {}", per_item(wall), per_item(cpu));
}
