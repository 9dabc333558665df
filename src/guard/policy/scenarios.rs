//! Whole jobs as policies alone. Facts are copied from rank to rank, and the clock is a number.

use std::time::{Duration, Instant};

use fastrand::Rng;

use super::{Action, Diagnosis, Event, Needs, OpenSection, Policy, Readings, Ruling};
use crate::Deadline;
use crate::guard::config::{Failure, Group, Limits, Sample};
use crate::lifeline::{CauseKind, Fact, News, RankSet};
use crate::rank::Rank;

const TICK: Duration = Duration::from_millis(50);
const MAIN_THREAD: i64 = 1;

struct Process {
    policy: Policy,
    steps: u64,
    sample: Sample,
    said: Vec<String>,
    ended: Option<(Instant, i32)>,
}

struct Cluster {
    ranks: Vec<Process>,
    now: Instant,
    start: Instant,
    /// What asking the job shows, and how often it has been asked without and with stacks.
    diagnosis: Diagnosis,
    examinations: [u32; 2],
    mail: Vec<(usize, News)>,
}

impl Cluster {
    fn new(size: u32) -> Self {
        let start = Instant::now();
        let mut cluster = Self {
            ranks: Vec::new(),
            now: start,
            diagnosis: Diagnosis::default(),
            examinations: [0; 2],
            mail: Vec::new(),
            start,
        };
        (0..size).for_each(|rank| cluster.enter(rank, size, 0));
        cluster
    }

    fn enter(&mut self, rank: u32, size: u32, guard_number: u32) {
        let place = Rank::new(rank, Some(size), None).unwrap();
        let policy = Policy::new(
            Limits::default(),
            place.clone(),
            "h".into(),
            MAIN_THREAD,
            Default::default(),
            self.now,
        );
        let process = Process {
            policy,
            steps: 0,
            sample: Sample::default(),
            said: Vec::new(),
            ended: None,
        };
        let rank = rank as usize;
        self.ranks
            .splice(rank..self.ranks.len().min(rank + 1), [process]);
        self.send(rank, Event::Connect(place, guard_number));
        let joined = Fact::Joined(RankSet::of(rank as u32));
        self.ranks[rank].policy.replicas().own_mut().post(joined);
    }

    fn send(&mut self, rank: usize, event: Event) {
        let others: Vec<_> = self
            .living()
            .into_iter()
            .filter(|&other| other != rank)
            .collect();
        let process = &mut self.ranks[rank];
        let readings = Readings {
            now: self.now,
            time_us: 1_000_000 + (self.now - self.start).as_micros() as u64,
            steps: process.steps,
            recorded_calls: None,
            has_lifeline: true,
            is_written: true,
            has_save_to_make: false,
            has_stuck_save: false,
            exit_waits_for_jobs: false,
            has_dump_to_write: false,
            term_is_waiting: false,
            interrupt_is_waiting: false,
        };
        let mut events = vec![event];
        while let Some(event) = events.pop() {
            let actions = process.policy.on(event, &readings);
            events.extend((!actions.is_empty()).then_some(Event::Tick));
            for action in actions {
                match action {
                    Action::Say(line) => process.said.push(line),
                    Action::ReportExiting(_) => process.said.push("exiting".into()),
                    Action::DivertSteps => events.push(Event::StepsDiverted(process.steps)),
                    Action::Probe { wants_groups } => {
                        let mut sample = process.sample.clone();
                        sample.groups.retain(|_| wants_groups);
                        events.push(Event::Sampled(sample, self.now));
                    }
                    Action::StartSurvey(number) => {
                        let survey = || News::Survey {
                            origin: rank as u32,
                            number,
                        };
                        self.mail
                            .extend(others.iter().map(|&other| (other, survey())));
                    }
                    Action::AnswerSurvey {
                        origin,
                        number,
                        here,
                    } => {
                        self.mail.push((
                            origin as usize,
                            News::Positions {
                                number,
                                positions: vec![here],
                            },
                        ));
                    }
                    Action::Examine { with_stacks } => {
                        self.examinations[usize::from(with_stacks)] += 1;
                        let found = self.diagnosis.clone();
                        let report =
                            (with_stacks || found.proof.is_some()).then(|| "the stacks".into());
                        events.push(Event::Examined(Diagnosis { report, ..found }));
                    }
                    _ => {}
                }
            }
        }
    }

    fn living(&self) -> Vec<usize> {
        (0..self.ranks.len())
            .filter(|&rank| self.ranks[rank].ended.is_none())
            .collect()
    }

    fn share_facts(&mut self) {
        let mut facts = Vec::new();
        for rank in self.living() {
            let replicas = self.ranks[rank].policy.replicas();
            let all = replicas
                .others()
                .chain([(replicas.generation(), replicas.own())]);
            facts.extend(all.map(|(number, replica)| (number, replica.facts(!0))));
        }
        for rank in self.living() {
            for (number, facts) in facts.clone() {
                let replica = self.ranks[rank].policy.replicas().of_mut(number).unwrap();
                facts.into_iter().for_each(|fact| replica.post(fact));
            }
        }
    }

    fn end(&mut self, rank: usize, status: i32) {
        self.share_facts();
        self.ranks[rank].ended = Some((self.now, status));
        let generation = self.ranks[rank].policy.replicas().generation();
        if let Some(&neighbour) = self.living().first() {
            let lost = News::Lost {
                generation,
                rank: rank as u32,
                host: "h".into(),
                death: crate::lifeline::Death::Silent(None),
            };
            self.send(neighbour, Event::News(lost));
        }
    }

    fn run(&mut self, seconds: f64) {
        let until = self.now + Duration::from_secs_f64(seconds);
        while self.now < until {
            self.share_facts();
            for (rank, news) in std::mem::take(&mut self.mail) {
                self.send(rank, Event::News(news));
            }
            for rank in self.living() {
                self.send(rank, Event::Check(None));
                let controls = self.ranks[rank].policy.controls();
                if controls.exit_at <= Deadline::At(self.now) {
                    self.end(rank, controls.exit_status);
                }
            }
            self.now += TICK;
        }
    }

    fn raise(&mut self, rank: usize, message: &str) {
        self.send(rank, Event::Raise(message.into()));
    }

    fn protect(&mut self, rank: usize, id: u64, seconds: u64, needs: Needs) {
        let (limit, thread) = (Duration::from_secs(seconds), Some(MAIN_THREAD));
        self.send(
            rank,
            Event::OpenSection(
                id,
                OpenSection {
                    limit,
                    needs,
                    thread,
                },
            ),
        );
    }

    fn set_counts(&mut self, rank: usize, entered: u64, awaited: u64) -> Sample {
        let sample = &mut self.ranks[rank].sample;
        sample.groups = vec![Group {
            name: "world".into(),
            entered,
            awaited,
        }];
        // Other groups make the totals differ, as they do in a pipeline.
        sample.probe.collectives = Some(entered + 10 * rank as u64);
        sample.clone()
    }

    fn step(&mut self) {
        self.ranks.iter_mut().for_each(|process| process.steps += 1);
    }

    /// From now on, asking the job names rank 1.
    fn blame(&mut self, proof: Option<CauseKind>, is_working: bool) {
        self.diagnosis = Diagnosis {
            proof,
            is_absence: proof.is_none(),
            ranks: RankSet::of(1),
            summary: "it is rank 1".into(),
            still_for: Duration::from_secs(if is_working { 0 } else { 5 }),
            ..Diagnosis::default()
        };
    }

    fn lines(&self) -> Vec<usize> {
        self.ranks
            .iter()
            .map(|process| process.said.len())
            .collect()
    }

    fn causes(&self) -> Vec<Option<(CauseKind, u32)>> {
        let outcomes = self.ranks.iter().map(|process| process.policy.outcome());
        outcomes
            .map(|outcome| outcome.map(|it| (it.cause.kind, it.cause.rank)))
            .collect()
    }

    fn statuses(&self) -> Vec<Option<i32>> {
        self.ranks
            .iter()
            .map(|process| Some(process.ended?.1))
            .collect()
    }
}

#[test]
fn the_others_end_after_their_grace_and_the_failed_rank_at_its_deadline() {
    let mut job = Cluster::new(3);
    job.raise(1, "boom");
    job.run(0.9);
    assert_eq!(job.causes(), [Some((CauseKind::Error, 1)); 3]);
    assert_eq!(job.statuses(), [None; 3]);
    job.run(0.4);
    assert_eq!(job.statuses(), [Some(75), None, Some(75)]);
    job.run(9.0);
    assert_eq!(job.statuses()[1], Some(1));
    assert_eq!(
        job.ranks[0].said,
        ["rank 0 stops: rank 1 on h failed at step 0: boom"]
    );
}

#[test]
fn an_abort_that_was_held_still_comes_before_a_stuck_ranks_exit() {
    let (mut job, mut limits) = (Cluster::new(3), Limits::default());
    limits.abort_ends_job = true;
    (0..3).for_each(|rank| job.send(rank, Event::Configure(limits)));
    job.protect(0, 1, 60, Needs::Nothing);
    job.run(0.1);
    job.raise(2, "boom");
    job.send(2, Event::Unwound);
    job.run(5.0);
    assert!(!job.ranks[2].policy.may_abort());
    job.send(0, Event::CloseSection(1));
    job.run(0.9);
    assert!(job.ranks[2].policy.may_abort());
    assert_eq!(job.statuses(), [None; 3]);
    job.run(0.4);
    assert_eq!(job.statuses(), [Some(1), Some(1), None]);
}

#[test]
fn a_closed_connection_waits_for_the_error_behind_it_but_not_for_ever() {
    for (delay, cause) in [(1.5, (CauseKind::Error, 1)), (2.5, (CauseKind::Engine, 0))] {
        let mut job = Cluster::new(2);
        job.raise(0, "gloo: Connection closed by peer");
        assert_ne!(job.ranks[0].policy.controls().exit_at, Deadline::Never);
        job.run(delay);
        job.raise(1, "out of memory");
        job.run(0.5);
        assert_eq!(job.causes(), [Some(cause); 2]);
        assert!(job.ranks[1].said.concat().contains("out of memory"));
    }
}

#[test]
fn an_undescribed_error_holds_sigterm_and_outranks_a_later_one() {
    let mut job = Cluster::new(2);
    job.send(
        0,
        Event::Raise(Failure {
            is_undescribed: true,
            .."MemoryError".into()
        }),
    );
    assert!(job.ranks[0].policy.controls().holds_term);
    job.run(1.0);
    job.raise(1, "NCCL timeout");
    job.raise(0, "MemoryError: no room");
    job.run(0.5);
    assert_eq!(
        job.ranks[1].said,
        ["rank 1 stops: rank 0 on h failed at step 0: MemoryError: no room"]
    );
}

#[test]
fn uneven_input_is_proved_only_by_the_groups_own_count() {
    for (entered_by_0, cause) in [(8, None), (7, Some((CauseKind::Uneven, 0)))] {
        let mut job = Cluster::new(3);
        let sample = job.set_counts(0, entered_by_0, 0);
        job.send(0, Event::LeaveGroups(sample, None));
        job.send(0, Event::Finish);
        job.set_counts(1, 8, 8);
        job.run(3.0);
        assert_eq!(job.causes(), [None; 3]);
        job.run(5.0);
        assert_eq!(job.causes(), [cause; 3]);
    }
}

#[test]
fn an_engines_error_waits_for_no_better_cause_only_if_a_finished_rank_is_proven_short() {
    for (entered_by_0, has_finished) in [(7, true), (8, true), (7, false)] {
        let mut job = Cluster::new(3);
        let sample = job.set_counts(0, entered_by_0, 0);
        job.send(0, Event::LeaveGroups(sample, None));
        if has_finished {
            job.send(0, Event::Finish);
        }
        job.run(0.1);
        let sample = job.set_counts(1, 8, 8);
        job.send(1, Event::Sampled(sample, job.now));
        job.raise(1, "gloo: connection closed by peer");
        job.run(0.19);
        let is_told = |rank: &Process| rank.said.iter().any(|it| it.contains("uneven input"));
        let is_proven = entered_by_0 == 7 && has_finished;
        assert_eq!(job.ranks.iter().any(is_told), is_proven);
        job.run(30.0);
        assert!(job.ranks.iter().all(is_told));
        assert_eq!(job.statuses(), [Some(75), Some(1), Some(75)]);
    }
}

#[test]
fn a_stale_count_for_a_group_that_was_left_proves_nothing() {
    let mut job = Cluster::new(2);
    for entered in [8, 3] {
        let sample = job.set_counts(0, entered, 0);
        job.send(0, Event::LeaveGroups(sample, None));
    }
    job.send(0, Event::Finish);
    job.set_counts(1, 8, 8);
    job.run(8.0);
    assert_eq!(job.causes(), [None; 2]);
}

#[test]
fn a_signal_that_reaches_a_rank_after_the_culprits_failure_still_counts() {
    for (culprit_got_it, status) in [(true, None), (false, Some(75))] {
        let mut job = Cluster::new(2);
        if culprit_got_it {
            job.send(1, Event::Signalled("SIGINT".into()));
        }
        job.raise(1, "KeyboardInterrupt");
        job.run(0.5);
        job.send(0, Event::Signalled("SIGINT".into()));
        job.run(60.0);
        assert_eq!(job.statuses()[0], status);
        job.run(541.0);
        assert_eq!(job.statuses(), [Some(75), Some(1)]);
    }
}

#[test]
fn a_launchers_notice_of_a_loss_earns_no_time_but_any_other_signal_does() {
    let own: fn(String) -> Event = Event::Signalled;
    let engines: fn(String) -> Event = Event::EngineSignalled;
    for (signals, status) in [
        (&[(engines, 0.05)][..], Some(75)),
        (&[(own, 0.05)], None),
        (&[(own, 0.0), (engines, 0.05)], None),
        (&[(engines, 5.0), (engines, 0.05)], None),
    ] {
        let mut job = Cluster::new(2);
        for (event, seconds_after) in signals {
            job.send(0, event("SIGUSR1".into()));
            job.run(*seconds_after);
        }
        job.end(1, 137);
        job.run(60.0);
        assert_eq!(job.statuses()[0], status);
    }
}

#[test]
fn a_signal_lapses_once_the_rank_has_trained_on() {
    for (seconds_of_training, status) in [(20, None), (40, Some(75))] {
        let mut job = Cluster::new(2);
        job.send(0, Event::Signalled("SIGUSR1".into()));
        for _ in 0..seconds_of_training {
            job.ranks[0].steps += 1;
            job.run(1.0);
        }
        job.raise(1, "boom");
        job.run(15.0);
        assert_eq!(job.statuses()[0], status);
    }
}

#[test]
fn a_late_failure_ends_the_next_guard_only_once_a_process_has_ended_of_it() {
    let mut job = Cluster::new(2);
    job.send(1, Event::Finish);
    job.ranks[1]
        .policy
        .replicas()
        .own_mut()
        .post(Fact::Gone(RankSet::of(1)));
    job.run(0.1);
    job.enter(1, 2, 1);
    job.raise(0, "late");
    job.run(9.0);
    assert_eq!(job.causes(), [Some((CauseKind::Error, 0)), None]);
    job.run(3.0);
    assert_eq!(job.causes(), [Some((CauseKind::Error, 0)); 2]);
    assert_eq!(job.statuses(), [Some(1), Some(75)]);
}

#[test]
fn all_ranks_agree_on_a_stop_beyond_the_highest_count() {
    let mut job = Cluster::new(4);
    (0..4).for_each(|rank| job.ranks[rank].steps = 10 + rank as u64);
    job.send(2, Event::StopRequested("SIGTERM".into()));
    job.run(0.5);
    assert!(
        job.ranks
            .iter()
            .all(|it| it.policy.ruling() == Ruling::StopAt(14))
    );
}

#[test]
fn a_proof_is_reported_at_5_s_and_ends_the_job_at_30() {
    let mut job = Cluster::new(3);
    job.blame(Some(CauseKind::Mismatch), false);
    job.run(4.9);
    assert_eq!(job.lines(), [0; 3]);
    job.run(24.9);
    assert_eq!((job.lines(), job.causes()), (vec![1, 1, 0], vec![None; 3]));
    job.run(2.0);
    assert_eq!(job.causes(), [Some((CauseKind::Mismatch, 1)); 3]);
    assert_eq!(job.statuses(), [Some(124); 3]);
}

#[test]
fn a_proof_that_no_longer_holds_or_lies_in_a_section_ends_nothing() {
    for is_protected in [false, true] {
        let mut job = Cluster::new(2);
        job.blame(Some(CauseKind::Deadlock), false);
        job.run(10.0);
        match is_protected {
            true => job.protect(1, 0, 1, Needs::Trainers),
            false => job.blame(None, true),
        }
        job.run(100.0);
        assert_eq!(job.causes(), [None; 2]);
    }
}

#[test]
fn an_idle_absent_rank_is_reported_once_at_30_s_and_so_is_its_return() {
    let mut job = Cluster::new(3);
    job.blame(None, false);
    job.run(29.9);
    assert_eq!(job.lines(), [0; 3]);
    job.run(0.5);
    assert_eq!(job.lines(), [1, 1, 0]);
    job.run(400.0);
    job.step();
    job.run(1.0);
    assert_eq!(
        job.ranks[1].said,
        ["the stacks", "the job moves again, after 430 s"]
    );
    assert_eq!((job.lines(), job.causes()), (vec![2, 2, 0], vec![None; 3]));
}

#[test]
fn a_rank_that_works_or_a_pause_that_is_usual_is_not_worth_a_word() {
    let mut job = Cluster::new(2);
    job.step();
    job.blame(None, true);
    job.run(100.0);
    assert!(
        job.examinations.iter().sum::<u32>() <= 8,
        "{:?}",
        job.examinations
    );
    job.step();
    job.blame(None, false);
    let stacks_taken = job.examinations[1];
    job.run(200.0);
    assert_eq!(
        (job.lines(), job.examinations[1]),
        (vec![0; 2], stacks_taken)
    );
}

#[test]
fn a_job_that_advances_is_never_examined_although_one_rank_is_idle() {
    let mut job = Cluster::new(2);
    for _ in 0..60 {
        job.ranks[1].steps += 1;
        job.run(1.0);
    }
    assert_eq!(job.examinations, [0, 0]);
}

#[test]
fn the_finding_takes_the_place_of_an_engines_timeout() {
    let mut job = Cluster::new(3);
    job.blame(None, true);
    job.run(10.0);
    job.raise(2, "gloo: Timed out waiting 10000ms");
    job.run(0.5);
    assert_eq!(job.causes(), [Some((CauseKind::Stall, 1)); 3]);
    let words = "it is rank 1; the engine then gave up on rank 2: gloo: Timed out waiting 10000ms";
    assert_eq!(job.ranks[2].said, [format!("rank 2 stops: {words}")]);
}

/// Whatever fails and when, every rank ends, names one cause, and outlives every section that holds.
#[test]
fn random_failures_end_the_job_with_one_cause_and_cut_no_section() {
    for seed in 0..100 {
        let random = &mut Rng::with_seed(seed);
        let size = random.usize(2..6);
        let mut job = Cluster::new(size as u32);
        let (saver, limit) = (random.usize(..size), random.u64(1..20));
        let needs = random.choice([Needs::Nothing, Needs::Trainers]).unwrap();
        job.protect(saver, 0, limit, needs);
        job.run(random.f64());
        let (failed_at, mut killed) = (job.now, Vec::new());
        for _ in 0..random.usize(1..3) {
            let rank = random.choice(job.living()).unwrap();
            match random
                .choice(["boom", "NCCL timeout", "gloo: socket closed", "kill"])
                .unwrap()
            {
                "kill" if rank != saver => {
                    job.end(rank, -9);
                    killed.push(rank);
                }
                message => job.raise(rank, message),
            }
            job.run(random.f64() / 10.0);
        }
        job.run(35.0);
        let survivors = || (0..size).filter(|rank| !killed.contains(rank));
        let (causes, hold) = (job.causes(), Duration::from_secs(limit));
        for rank in survivors() {
            let (ended, status) = job.ranks[rank]
                .ended
                .unwrap_or_else(|| panic!("seed {seed}"));
            assert!(
                status != 0 && causes[rank].is_some() && causes[rank] == causes[saver],
                "seed {seed}: {causes:?}"
            );
            assert!(
                needs == Needs::Trainers || ended >= failed_at + hold,
                "seed {seed}"
            );
        }
    }
}

#[test]
fn a_rank_whose_thread_trains_on_after_its_script_is_not_exiting() {
    for trains_on in [false, true] {
        let mut job = Cluster::new(1);
        job.send(0, Event::ScriptEnded);
        for _ in 0..20 {
            job.ranks[0].steps += u64::from(trains_on);
            job.run(10.0);
        }
        assert_eq!(job.ranks[0].said, ["exiting"][..usize::from(!trains_on)]);
        assert_eq!(job.living(), [0]);
    }
}

#[test]
fn the_stall_timeout_spares_ranks_that_are_exiting_but_not_one_that_waits_for_them() {
    for (exiting, survivors) in [(2, 2), (1, 0)] {
        let mut job = Cluster::new(2);
        for rank in 0..2 {
            let limits = Limits {
                stall_timeout: Duration::from_secs(20),
                ..Limits::default()
            };
            job.send(rank, Event::Configure(limits));
            job.ranks[rank].steps = 1;
        }
        (0..exiting).for_each(|rank| job.send(rank, Event::ScriptEnded));
        job.run(90.0);
        assert_eq!(job.living().len(), survivors);
    }
}
