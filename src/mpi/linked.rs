//! The guard that a program enters itself, on every rank of a communicator.
//!
//! It calls `MPI_Finalize` only after success, and `MPI_Abort` only once no rank holds the exit.

use std::sync::Arc;
use std::time::Duration;

use super::engine::{Caller, Engine, Place};
use super::gather::Gather;
use super::{aborts, groups};
use crate::guard::{self, Guard, Hook, HookKind, Options};
use crate::os::fork::{Origin, PerProcess};
use crate::os::monitor::Monitor;
use crate::os::{output, process, signals};
use crate::section_server::SectionServer;
use crate::{Deadline, Result};

#[derive(Default)]
struct Owner {
    exists: bool,
    gather: Option<Arc<Gather>>,
    /// It answers for as long as the guard lasts, also once `on_failure` has run.
    server: Option<Arc<SectionServer>>,
}

static OWNER: PerProcess<Monitor<Owner>> = PerProcess::new();

/// Held by the guard that ends MPI, which is the first in the process.
pub struct Ownership(Origin);

impl Drop for Ownership {
    fn drop(&mut self) {
        if !self.0.is_inherited() {
            let _dropped_outside_the_lock = std::mem::take(&mut *OWNER.get().lock());
        }
    }
}

/// Enters the guard. Inside another such guard it is a plain one, and leaves MPI to that.
pub fn enter(
    engine: Arc<dyn Engine>,
    place: &Place,
    mut options: Options,
) -> Result<(Guard, Option<Ownership>)> {
    if std::mem::replace(&mut OWNER.get().lock().exists, true) {
        return Ok((Guard::new(options)?, None));
    }
    let (ownership, caller) = (Ownership(Origin::current()), Caller::this_thread(engine));
    options.rank = Some(place.as_rank()?);
    options.scope = groups::scope(place);
    options.abort_ends_job = true;
    signals::find_engines_handler(c"PMPI_Init");
    mind_the_rest_of_the_world(&caller, place, &mut options)?;
    let gather = meet(&caller, &mut options);
    end_mpi(caller, &mut options);
    let guard = Guard::new(options)?;
    // The other ranks count on this collective even if this one has no card to give.
    gather.iter().for_each(|gather| gather.start(""));
    OWNER.get().lock().gather = gather;
    Ok((guard, Some(ownership)))
}

/// Advances the exchange of cards, and gives whether this thread should do so again.
pub fn poll() -> bool {
    let gather = OWNER.get().lock().gather.clone();
    gather.is_some_and(|gather| gather.poll())
}

fn mind_the_rest_of_the_world(caller: &Caller, place: &Place, options: &mut Options) -> Result<()> {
    let outsiders = groups::outsiders(place);
    if outsiders.is_empty() {
        caller.get().inspect(|engine| engine.finalize_together());
        return Ok(());
    }
    // MPI_Finalize also waits for the ranks outside the communicator, which may work on for hours.
    options.finish_report.get_or_insert(Duration::MAX);
    options.finish_timeout.get_or_insert(Duration::MAX);
    let interfaces = guard::interfaces(options.network_interface.clone());
    if !guard::is_disabled()?
        && let Some(server) = groups::announce(caller, place, &interfaces)
    {
        let (caller, server) = (caller.clone(), Arc::new(server));
        OWNER.get().lock().server = Some(Arc::clone(&server));
        let wait = Hook::new(move || groups::wait_for(&outsiders, &caller, &server));
        options.hooks.push((HookKind::OnFailure, wait));
    }
    Ok(())
}

fn meet(caller: &Caller, options: &mut Options) -> Option<Arc<Gather>> {
    if options.rendezvous.is_some() || options.rendezvous_directory.is_some() {
        return None;
    }
    let gather = Arc::new(Gather::new(caller.clone(), options.join));
    options.rendezvous = Some(Arc::clone(&gather) as _);
    // MPI_Finalize allows no pending request, and the program's `clean` may free the communicator.
    let pending = Arc::clone(&gather);
    let complete = Hook::after_success(move || {
        pending.wait(Deadline::Never);
        Ok(())
    });
    options.hooks.insert(0, (HookKind::Clean, complete));
    Some(gather)
}

fn end_mpi(caller: Caller, options: &mut Options) {
    let finalizer = caller.clone();
    let finalize = Hook::after_success(move || {
        // The work is done, and a program without the guard would not have looked at this.
        if let Some(Err(why)) = finalizer.get().map(Engine::finalize) {
            output::warn(why.message());
        }
        Ok(())
    });
    let abort = Hook::new(move || {
        process::flush_stdio();
        caller.get().inspect(|it| it.abort(aborts::status()));
        Ok(())
    });
    (options.hooks).extend([(HookKind::Clean, finalize), (HookKind::Abort, abort)]);
}
