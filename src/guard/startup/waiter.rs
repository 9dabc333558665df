//! Looks out for a rank that waits for the others at start-up: for their failures, and for who is
//! missing. It ends once the lifeline can do that.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use super::board::{Board, Note};
use super::place::{Host, Place};
use super::rules::{self, Age, Stay, Verdict};
use super::staying::Staying;
use crate::Deadline;
use crate::diagnose::{Kind, Life, not_started};
use crate::guard::config::Limits;
use crate::guard::policy::Event;
use crate::guard::runtime::{Runtime, State};
use crate::lifeline::RankSet;
use crate::status::{self, Sibling};
use crate::text::in_seconds;

/// A job that is seen to advance this often has started, though some rank has no guard.
const ADVANCES: u32 = 3;
/// A note that was there already gets this long to show that its rank still is.
const LOOKS_FOR_A_BEAT: u32 = 8;
/// The list of arrivals grows with the job, so larger jobs read it more seldom.
const RANKS_FOR_EACH_LOOK: u32 = 64;

pub struct Wait {
    pub place: Place,
    timeout: Duration,
    /// The engine's call has returned.
    pub is_back: AtomicBool,
    /// It has failed.
    pub is_given_up: AtomicBool,
    /// The store has counted this rank among those that wait.
    pub has_arrived: AtomicBool,
    /// The job has started.
    pub is_over: AtomicBool,
}

impl Wait {
    pub fn new(place: Place, timeout: Duration) -> Self {
        Self {
            place,
            timeout,
            is_back: false.into(),
            is_given_up: false.into(),
            has_arrived: false.into(),
            is_over: false.into(),
        }
    }

    fn has_started(&self, state: &State) -> bool {
        self.is_back.load(SeqCst) && state.lifeline_outcome().is_some()
    }

    fn has_ended(&self, state: &State) -> bool {
        self.has_started(state) || self.is_given_up.load(SeqCst) || !state.policy().is_running()
    }
}

struct Waiter<'a> {
    wait: &'a Wait,
    place: &'a Place,
    runtime: &'a Arc<Runtime>,
    limits: Limits,
    began: Instant,
    started_us: u64,
    looks: u32,
    /// The beat at the last look.
    beat: Option<i64>,
    missing: RankSet,
    /// Why the store cannot be reached, and since when.
    trouble: Option<(String, Instant)>,
    /// The failure that was printed last.
    told: Option<String>,
    /// Its rank, whose absence needs no more words.
    failed: RankSet,
    /// The attempt whose failure was last acknowledged.
    heard: Option<u32>,
    /// The look at which to join the arrivals again.
    next_signing: u32,
    has_named_ranks: bool,
    has_named_master: bool,
    has_spoken: bool,
}

pub fn run(wait: &Wait, runtime: &Arc<Runtime>) {
    let (limits, started_us) = {
        let state = runtime.read();
        (*state.policy().limits(), state.started_us())
    };
    let waiter = Waiter {
        wait,
        place: &wait.place,
        runtime,
        limits,
        began: Instant::now(),
        started_us,
        looks: 0,
        beat: None,
        missing: RankSet::default(),
        trouble: None,
        told: None,
        failed: RankSet::default(),
        heard: None,
        next_signing: 0,
        has_named_ranks: false,
        has_named_master: false,
        has_spoken: false,
    };
    waiter.run();
}

impl Waiter<'_> {
    fn run(mut self) {
        let Place {
            rank, world_size, ..
        } = *self.place;
        // A large job's ranks come all at once, and the engine's own calls go first.
        let mut pause = self.place.period() * rank / world_size.max(1000);
        let (mut counts, mut advances) = ((0, 0), 0);
        loop {
            let state = (self.runtime).wait(Deadline::after(pause), |it| self.wait.has_ended(it));
            let here = state.position();
            let now = (here.step, here.collectives.unwrap_or(0));
            advances += u32::from(std::mem::replace(&mut counts, now) != now);
            let has_started = self.wait.has_started(&state) || advances >= ADVANCES;
            if has_started || self.wait.has_ended(&state) {
                drop(state);
                return self.end(has_started);
            }
            drop(state);
            if !self.look() {
                return;
            }
            self.show();
            pause = self.place.period();
        }
    }

    fn end(&self, has_started: bool) {
        self.wait.is_over.store(has_started, SeqCst);
        self.runtime.update(|state| {
            (state.startup).take_if(|life| matches!(life, Life::Waiting { .. }));
            if has_started && self.has_spoken && state.policy().is_running() {
                let after = in_seconds(self.began.elapsed());
                state.say(&format!("the job has started, after {after}"));
            }
        });
    }

    fn show(&self) {
        let life = Life::Waiting {
            missing: self.missing.clone(),
            trouble: (self.trouble.clone())
                .and_then(|(words, since)| (since.elapsed() >= rules::SKEW).then_some(words)),
            is_told: self.told.is_some(),
        };
        self.runtime.update(|state| {
            if state.policy().is_running() {
                state.startup = Some(life);
            }
        });
    }

    /// False once this rank has been ended.
    fn look(&mut self) -> bool {
        let (place, has_store) = (self.place, self.trouble.is_none());
        self.looks += 1;
        let found = Board::open(place).and_then(|board| self.read(&board));
        let news = match found {
            Ok(news) => {
                self.trouble = None;
                news
            }
            Err(why) => {
                let since = self.trouble.take().map_or_else(Instant::now, |it| it.1);
                let words = format!("cannot reach the master at {}: {why}", place.address());
                self.trouble = Some((crate::text::one_line(&words), since));
                // The next store may be a new one.
                if place.host == Host::Rank0 && why.kind() == io::ErrorKind::ConnectionRefused {
                    self.wait.has_arrived.store(false, SeqCst);
                    self.beat = None;
                }
                if has_store {
                    self.missing = RankSet::default();
                }
                self.name_master(since);
                self.ask_rank_0()
            }
        };
        news.is_none_or(|(note, is_live)| self.take(&note, is_live))
    }

    /// Gives a note that may be news, with whether a failed rank is still there.
    fn read(&mut self, board: &Board) -> io::Result<Option<(Note, bool)>> {
        if !self.wait.has_arrived.load(SeqCst) {
            board.arrive()?;
            self.wait.has_arrived.store(true, SeqCst);
        }
        // A node that is restarted alone takes earlier arrivals for those of another attempt.
        let may_look_stale = self.place.host == Host::FirstAgent && self.told.is_some();
        if may_look_stale && self.looks >= self.next_signing {
            board.sign()?;
            // Ever more seldom, as every rank reads all the lines.
            self.next_signing = self.looks + (self.looks / 4).max(4 * LOOKS_FOR_A_BEAT);
        }
        let beat = board.beat(0)?;
        let last = self.beat.replace(beat);
        let is_live = last.is_some_and(|last| last != beat);
        let is_time_for_old_news = match self.place.host {
            Host::FirstAgent => self.looks == LOOKS_FOR_A_BEAT,
            _ => last.is_none(),
        };
        if beat > 0 && (is_live || is_time_for_old_news) {
            return Ok(board.note()?.map(|note| (note, is_live)));
        }
        let patience = rules::patience(true, self.wait.timeout, self.place, &self.limits);
        let is_due = !self.has_named_ranks && self.began.elapsed() >= patience;
        if is_due
            || self
                .looks
                .is_multiple_of(self.place.world_size.div_ceil(RANKS_FOR_EACH_LOOK))
        {
            self.missing = board.missing(self.started_us)?;
        }
        if is_due {
            self.has_named_ranks = true;
            if !self.missing.without(&self.failed).is_empty()
                && board.claim_report(self.started_us)?
            {
                self.name_ranks();
            }
        }
        Ok(None)
    }

    /// A rank 0 that has failed serves no store, but on its own host it can be asked.
    fn ask_rank_0(&self) -> Option<(Note, bool)> {
        if self.place.host != Host::Rank0 || self.place.rank == 0 || self.looks % 4 != 1 {
            return None;
        }
        let launch = self.runtime.read().launch();
        let siblings = Sibling::all(launch, self.place.world_size);
        match siblings.iter().find(|it| it.rank() == 0)?.life()? {
            Life::Failed(note) => Some((Note::parse(note.as_bytes())?, true)),
            _ => None,
        }
    }

    /// False if the note ends this rank.
    fn take(&mut self, note: &Note, is_live: bool) -> bool {
        let (place, cause) = (self.place, note.cause());
        let age = Age {
            is_live,
            started_us: self.started_us,
        };
        let verdict = rules::verdict(note, age, place, &self.limits);
        let (runtime, has_store) = (self.runtime, self.trouble.is_none());
        let is_first =
            verdict != Verdict::Ignore && self.heard.replace(note.attempt) != Some(note.attempt);
        let acknowledge = || {
            runtime.wait_until_printed(rules::SKEW);
            if is_first && has_store {
                let _ = Board::open(place).and_then(|board| board.hear(note));
            }
        };
        match verdict {
            Verdict::Ignore => {}
            Verdict::Say => {
                let summary = cause.summary();
                let last = self.told.replace(summary.clone());
                self.failed = RankSet::of(note.rank);
                if last.as_ref() != Some(&summary) {
                    let (me, other) = (place.rank, note.rank);
                    let hope = match self.limits.ends_at_startup {
                        _ if note.is_final => "",
                        None => {
                            " to be started again (UNHANG_ON_STARTUP_FAILURE=exit would end the wait)"
                        }
                        Some(_) => " to be started again",
                    };
                    runtime.say(&format!(
                        "rank {me} waits for rank {other}{hope}: {summary}"
                    ));
                    self.has_spoken = true;
                }
                acknowledge();
            }
            Verdict::End => {
                let staying = Staying::begin(runtime, Stay::of_follower(place, &self.limits));
                runtime.send(Event::FailedAtStartup(cause));
                runtime.outcome();
                acknowledge();
                if has_store {
                    staying.until_heard(place, note.attempt, 0);
                }
            }
        }
        verdict != Verdict::End
    }

    fn name_ranks(&mut self) {
        self.show();
        let (me, waited) = (self.place.rank, in_seconds(self.began.elapsed()));
        let news = not_started(&self.missing);
        self.speak(format!(
            "starting: {news}, where rank {me} has waited for {waited}"
        ));
    }

    fn name_master(&mut self, since: Instant) {
        let patience = rules::patience(false, self.wait.timeout, self.place, &self.limits);
        let is_due = since.elapsed() >= patience && !self.failed.contains(0);
        if let Some((words, _)) = self
            .trouble
            .clone()
            .filter(|_| is_due && !self.has_named_master)
        {
            self.has_named_master = true;
            self.show();
            let (me, waited) = (self.place.rank, in_seconds(since.elapsed()));
            let server = match self.place.host {
                Host::Rank0 => "rank 0 listens there once it reaches init_process_group",
                _ => "the first node's torchrun listens there for as long as it runs",
            };
            self.speak(format!(
                "starting: after {waited}, rank {me} {words}; {server}"
            ));
        }
    }

    /// Adds the stacks, if a rank that is missing is on this host.
    fn speak(&mut self, news: String) {
        self.has_spoken = true;
        self.runtime.say(&news);
        let launch = self.runtime.read().launch();
        let here = Sibling::all(launch, self.place.world_size);
        let is_speaker = self.trouble.is_none()
            || !here
                .iter()
                .any(|it| (1..self.place.rank).contains(&it.rank()));
        let is_missing = |it: &Sibling| match self.trouble {
            None => self.missing.contains(it.rank()),
            Some(_) => it.rank() == 0,
        };
        if is_speaker
            && here.iter().any(is_missing)
            && let Some(status) = status::examine(true)
            && matches!(status.finding().kind, Kind::Starting | Kind::Silent)
        {
            self.runtime.say(&status.to_text(false));
        }
    }
}
