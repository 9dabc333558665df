//! Adopted children die with this process, not with its guard. No other process is ever signalled.

use crate::os::fork::PerProcess;
use crate::os::monitor::Monitor;
use crate::os::tether::{Tether, child_is_running};
use crate::{Error, Result, Status};

static ADOPTED: PerProcess<Monitor<Vec<Tether>>> = PerProcess::new();

pub fn adopt(pid: i64) -> Result<()> {
    let mut adopted = ADOPTED.get().lock();
    adopted.retain(|tether| child_is_running(tether.pid()) == Some(true));
    let child = i32::try_from(pid)
        .ok()
        .filter(|&pid| pid > 0)
        .and_then(|pid| Some((pid, child_is_running(pid)?)));
    let Some((pid, is_running)) = child else {
        return Err(Error::invalid(format!(
            "pid {pid} is not a child of this process; only a rank's own children can be adopted"
        )));
    };
    if is_running && adopted.iter().all(|tether| tether.pid() != pid) {
        adopted.push(Tether::new(pid).map_err(|why| {
            Error::new(Status::Exhausted, format!("cannot adopt pid {pid}: {why}"))
        })?);
    }
    Ok(())
}
