//! Says what each thread is to unhang: which stage it works or waits for, or that it keeps house.

use super::bounds::name_from;
use super::findings::Seen;
use super::helper;
use super::snapshot::{Stage, State};
use crate::os::thread;
use crate::registry::activity::{Activity, Object};

pub fn describe(threads: &mut [Seen]) {
    let (activity, ours) = (Activity::now(), thread::ours());
    let stage = |(id, kind, name): &Object| Stage {
        id: *id,
        kind: kind.name().to_owned(),
        name: name_from(name.as_bytes()),
    };
    for Seen { task, thread, .. } in threads {
        let call = task.sleep.and_then(|it| it.call);
        let futex = call.filter(|&(number, _)| number == libc::SYS_futex);
        let awaited = futex.and_then(|(_, [address, _])| activity.waits_for(address as usize));
        thread.waits_for = awaited.map(stage);
        thread.works_for = activity.works_for(task.id).map(stage);
        // A thread is off the list as it starts and as it ends, but has its name.
        let is_in_passing =
            task.name.starts_with("unhang-") && (task.state != State::Sleeping || task.has_run());
        thread.is_housekeeping = (ours.contains(&task.id) || is_in_passing)
            && !activity.lists(task.id)
            || task.name.as_bytes() == helper::NAME.to_bytes();
    }
}
