//! What follows when a rank's launcher has ended. It ends the job only if the user has asked for that.

use super::context::Context;
use crate::lifeline::{CauseKind, Fact};

pub fn report(launcher: &str, local_rank: Option<u32>, context: &mut Context) {
    let (me, host) = (context.here.rank, &context.here.host);
    let news = format!("the launcher of rank {me} on {host}, {launcher}, has ended");
    if context.limits.ends_orphans {
        let cause = context.cause(CauseKind::Orphaned, &news);
        return context.post(Fact::Cause(cause));
    }
    // One rank speaks for all of that launcher's.
    let mut lower = me.saturating_sub(local_rank.unwrap_or(0))..me;
    let replica = context.replica();
    if lower.all(|rank| replica.gone().contains(rank) || replica.finished().contains(rank)) {
        context.say(format!(
            "{news}, and its ranks run on; UNHANG_ON_ORPHAN=exit would end them"
        ));
    }
}
