//! A status for a script. It is a stored format: within one version, fields are only added.

use serde_json::{Value, json};

use super::evidence::Silence;
use super::item::{Phase, Progress, Threads};
use super::places::site_of;
use super::slow::Slow;
use super::status::{Group, Status};
use super::waits::Side;
use super::words;
use crate::inspect::{Frame, Stage};
use crate::lifeline::RankSet;

const VERSION: u32 = 1;

fn list(ranks: &RankSet) -> Value {
    ranks.iter().collect()
}

impl Status {
    /// One JSON object, on one line.
    pub fn to_json(&self) -> String {
        let (finding, evidence) = (&self.finding, &self.evidence);
        let hosts = self.hosts();
        let absences = evidence.absences.iter().map(|it| {
            let kind = match it.why {
                Silence::Silent(_) => "silent",
                Silence::NotJoined => "not_joined",
                Silence::OutOfReach => "out_of_reach",
                Silence::Lost => "lost",
                Silence::Finished => "finished",
            };
            json!({"ranks": list(&it.ranks), "kind": kind, "summary": words::absence(&it.why)})
        });
        let gaps = self.gaps();
        let dead = self.dead_threads().map(|(it, by)| {
            json!({"ranks": list(by), "name": it.name, "error": it.error, "place": it.place})
        });
        let sides = self.waits().into_iter().flat_map(|it| &it.sides);
        let doubts = self.waits().into_iter().flat_map(|it| it.doubts.iter());
        let all = json!({
            "version": VERSION,
            "program": self.program(),
            "world_size": evidence.world_size,
            "idle_seconds": evidence.idle().map(|idle| idle.as_secs_f64()),
            "finding": {
                "kind": finding.kind.name(),
                "ranks": list(&finding.ranks),
                "proven": finding.proven,
                "summary": finding.summary,
                "sides": Value::from_iter(sides.map(|it| side(it, site_of(evidence, it)))),
                "doubts": Vec::from_iter(doubts),
                "slow": self.slow().map(slow),
            },
            "hosts": Value::from_iter(hosts.map(|(it, by)| json!({"name": it, "ranks": list(by)}))),
            "progress": Value::from_iter(evidence.progress().map(progress)),
            "unanswered": Value::from_iter(absences),
            "groups": Value::from_iter(self.groups.iter().map(group)),
            "dead_threads": Value::from_iter(dead),
            "gaps": Value::from_iter(gaps.map(|(it, by)| json!({"summary": it, "ranks": list(by)}))),
        });
        escape_for_terminals(&all.to_string())
    }
}

/// JSON lets some characters through that a terminal obeys.
fn escape_for_terminals(json: &str) -> String {
    let escape = |character: char| match crate::text::drives_terminals(character) {
        true => format!("\\u{:04x}", u32::from(character)),
        false => character.into(),
    };
    json.chars().map(escape).collect()
}

fn side(Side { ranks, group, call }: &Side, site: Option<String>) -> Value {
    json!({
        "ranks": list(ranks),
        "group": group,
        "operation": call.operation,
        "number": call.number,
        "peer": call.peer,
        "tag": call.tag,
        "bytes": call.bytes,
        "datatype": call.datatype,
        "state": call.state,
        "site": site,
    })
}

fn slow(slow: &Slow<Frame>) -> Value {
    json!({
        "rank": slow.slowest,
        "activity": slow.activity,
        "stack": Value::from_iter(slow.stack.iter().map(frame)),
        "cost": slow.cost,
        "step_seconds": slow.step.map(|step| step.as_secs_f64()),
    })
}

fn progress((at, ranks): (&Progress, &RankSet)) -> Value {
    json!({
        "ranks": list(ranks),
        "step": at.step,
        "collectives": at.collectives,
        "label": at.label,
        "protected": at.is_protected,
        "phase": match at.phase {
            Phase::Running => "running",
            Phase::Finished => "finished",
            Phase::Failed(..) => "failed",
        },
    })
}

fn group(group: &Group) -> Value {
    let stack = &group.stack;
    json!({
        "ranks": list(&group.ranks),
        "stack": Value::from_iter(stack.frames.iter().map(frame)),
        "cut": stack.cut.map(|cut| json!({"at": cut.at, "frames": cut.frames})),
        "lacks_outer_frames": stack.lacks_outer_frames,
        "lacks_inner_frames": stack.is_torn,
        "threads": Value::from_iter(group.threads.iter().map(threads)),
    })
}

fn frame(frame: &Frame) -> Value {
    json!({
        "file": frame.file.as_deref().or(frame.module.as_deref()).unwrap_or_default(),
        "line": frame.line,
        "function": frame.function,
        "module": frame.module,
        "language": frame.language,
        "library": frame.is_library,
    })
}

fn threads((threads, ranks): &(Threads, RankSet)) -> Value {
    let stage = |stage: &Stage| json!({"kind": stage.kind, "name": stage.name});
    let sleeps_in = threads.sleeps_in.as_ref();
    json!({
        "ranks": list(ranks),
        "process": threads.process,
        "name": threads.name,
        "main": threads.is_main,
        "count": threads.count,
        "state": threads.state,
        "holds_gil": threads.holds_gil,
        "sleeps_in": sleeps_in.map(|call| json!({"call": call.name, "file": call.file})),
        "waits_for": threads.waits_for.as_ref().map(stage),
        "works_for": threads.works_for.as_ref().map(stage),
    })
}
