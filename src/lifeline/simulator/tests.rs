//! What the lifeline promises, under faults. `TEST_SEEDS=N` runs N seeds of each scenario, and `7..8` one.

use std::time::Duration;

use fastrand::Rng;

use super::{ProcessId, Simulation, error_of};
use crate::lifeline::replica::ALL_TOPICS;
use crate::lifeline::{
    ANSWERS_LIMIT, Answers, Fact, ITEM_LIMIT, News, QUESTION_LIMIT, QueryId, RankSet,
};

const SECOND: Duration = Duration::from_secs(1);
const MS: Duration = Duration::from_millis(1);
const MOST_NEIGHBOURS: usize = 160;

fn for_seeds(usual: u64, scenario: impl Fn(u64, &mut Rng)) {
    for_seeds_in(0..usual, scenario);
}

fn for_seeds_in(usual: impl Iterator<Item = u64>, scenario: impl Fn(u64, &mut Rng)) {
    let number = |text: &str| text.parse().expect("a count, or a range such as 7..8");
    let seeds = std::env::var("TEST_SEEDS").map_or(Vec::from_iter(usual), |asked| {
        let (first, end) = asked.split_once("..").unwrap_or(("0", &asked));
        (number(first)..number(end)).collect()
    });
    let fails = |&seed: &u64| {
        let run = std::panic::AssertUnwindSafe(|| scenario(seed, &mut Rng::with_seed(!seed)));
        std::panic::catch_unwind(run).is_err()
    };
    let failures = Vec::from_iter(seeds.into_iter().filter(fails));
    assert!(failures.is_empty(), "with the seeds {failures:?}");
}

fn join(simulation: &mut Simulation, ids: impl Iterator<Item = ProcessId> + Clone) {
    ids.clone().for_each(|id| simulation.enter(id));
    let size = ids.clone().count() as u32;
    let is_whole = |simulation: &Simulation| {
        ids.clone()
            .all(|id| simulation.replicas(id).own().joined().len() == size)
    };
    simulation
        .run_until(30 * SECOND, is_whole)
        .expect("all join");
    simulation.run_for(20 * MS);
}

fn job(seed: u64, size: u32, fan_out: u32) -> Simulation {
    let mut simulation = Simulation::new(seed);
    simulation.options.fan_out = fan_out;
    let ids = simulation.spawn(size);
    join(&mut simulation, ids);
    simulation
}

fn small_job(seed: u64, random: &mut Rng) -> (Simulation, u32) {
    let size = random.u32(3..40);
    (job(seed, size, random.choice([2, 3, 32]).unwrap()), size)
}

fn stop(simulation: &mut Simulation, size: u32, stopped: impl IntoIterator<Item = u32>) -> RankSet {
    let stopped: RankSet = stopped.into_iter().collect();
    stopped
        .iter()
        .for_each(|id| simulation.set_stopped(id, true));
    RankSet::all(size).without(&stopped)
}

fn any_of(ranks: &RankSet, random: &mut Rng) -> u32 {
    ranks
        .iter()
        .nth(random.usize(..ranks.len() as usize))
        .unwrap()
}

fn fail(simulation: &mut Simulation, rank: u32) {
    simulation.post(rank, Fact::Cause(error_of(rank, simulation.now())));
}

/// How long it takes until each of `live` knows that all of them have heard of that rank's failure.
fn time_to_hear(simulation: &mut Simulation, live: &RankSet, culprit: u32) -> Duration {
    let knows = |simulation: &Simulation, id| {
        let own = simulation.replicas(id).own();
        own.cause().is_some_and(|cause| cause.rank == culprit)
            && live.without(own.heard()).is_empty()
    };
    let taken = simulation.run_until(10 * SECOND, |simulation| {
        live.iter().all(|id| knows(simulation, id))
    });
    let left = || {
        live.iter()
            .filter(|&id| !knows(simulation, id))
            .collect::<RankSet>()
    };
    assert!(simulation.most_neighbours() <= MOST_NEIGHBOURS);
    taken.unwrap_or_else(|| panic!("of {live}, {} did not hear all", left()))
}

fn reported_lost(simulation: &Simulation, size: u32) -> RankSet {
    let lost = |news: &News| match news {
        News::Lost { rank, .. } => Some(*rank),
        _ => None,
    };
    (0..size)
        .flat_map(|id| simulation.news(id))
        .filter_map(lost)
        .collect()
}

fn assert_falls_silent(simulation: &mut Simulation) {
    simulation.run_for(10 * SECOND);
    let before = simulation.traffic();
    simulation.run_for(3600 * SECOND);
    assert_eq!(simulation.traffic(), before);
}

fn connections(simulation: &Simulation, size: u32) -> Vec<RankSet> {
    let of = |id| {
        simulation
            .lifeline(id)
            .unwrap()
            .neighbours()
            .map(|card| card.rank)
            .collect()
    };
    (0..size).map(of).collect()
}

fn answers(simulation: &mut Simulation, asker: u32, asked: QueryId) -> (Answers, Duration) {
    let find = |simulation: &Simulation| {
        simulation.news(asker).iter().find_map(|news| match news {
            News::Answers { id, answers } if *id == asked => Some(answers.clone()),
            _ => None,
        })
    };
    let taken = simulation.run_until(60 * SECOND, |simulation| find(simulation).is_some());
    (find(simulation).expect("answers"), taken.unwrap())
}

fn ask(simulation: &mut Simulation, asker: u32, limit: Duration) -> QueryId {
    simulation
        .act(asker, |lifeline, _| lifeline.ask(b"where?".to_vec(), limit))
        .unwrap()
        .unwrap()
}

#[test]
fn a_seed_fixes_the_run() {
    let traffic = |seed| {
        let mut simulation = job(seed, 30, 3);
        simulation.kill(1);
        (
            simulation.run_until(SECOND, |all| all.replicas(29).own().cause().is_some()),
            simulation.traffic(),
        )
    };
    assert_eq!(traffic(1), traffic(1));
    assert_ne!(traffic(1), traffic(2));
}

#[test]
fn late_starters_join_and_then_a_healthy_job_is_silent() {
    for_seeds(6, |seed, random| {
        let (mut simulation, size) = (Simulation::new(seed), random.u32(2..24));
        simulation.options.fan_out = random.u32(2..6);
        let mut order: Vec<_> = simulation.spawn(size).collect();
        random.shuffle(&mut order);
        for id in order {
            simulation.enter(id);
            simulation.run_for(random.choice([0, 1, 50, 1500]).unwrap() * MS);
        }
        assert_falls_silent(&mut simulation);
        for id in 0..size {
            let own = simulation.replicas(id).own();
            assert!(own.joined().covers(size) && own.conflict().is_none());
            assert_eq!(simulation.news(id), []);
        }
    });
}

#[test]
fn a_notice_goes_round_one_stopped_rank_within_the_hearing_wait_and_with_no_rendezvous() {
    for_seeds(20, |seed, random| {
        let (mut simulation, size) = small_job(seed, random);
        simulation.is_rendezvous_up = false;
        let live = stop(&mut simulation, size, [random.u32(..3)]);
        let (holder, culprit) = (any_of(&live, random), any_of(&live, random));
        simulation.act(holder, |_, replicas| {
            replicas.own_mut().set_hold(holder, Some(500))
        });
        fail(&mut simulation, culprit);
        assert!(time_to_hear(&mut simulation, &live, culprit) < 300 * MS);
        assert!(
            live.iter()
                .all(|id| simulation.replicas(id).own().longest_hold(&live) == Some(500 * MS))
        );
    });
}

#[test]
fn a_notice_goes_round_any_stopped_ranks_and_the_detours_end_when_they_go_on() {
    for_seeds(12, |seed, random| {
        let (mut simulation, size) = small_job(seed, random);
        let (tree, culprit, share) = (
            connections(&simulation, size),
            random.u32(..size),
            random.f32(),
        );
        let live = stop(
            &mut simulation,
            size,
            (0..size).filter(|&id| id != culprit && random.f32() < share),
        );
        fail(&mut simulation, culprit);
        let taken = time_to_hear(&mut simulation, &live, culprit);
        // Calls come in slower waves when none is answered.
        let limit = if 4 * live.len() < size { 1500 } else { 1000 } * MS;
        assert!(taken < limit, "{live} of {size} took {taken:?}");
        assert_falls_silent(&mut simulation);
        (0..size).for_each(|id| simulation.set_stopped(id, false));
        time_to_hear(&mut simulation, &RankSet::all(size), culprit);
        assert_falls_silent(&mut simulation);
        assert_eq!(connections(&simulation, size), tree);
        assert!(reported_lost(&simulation, size).is_empty());
    });
}

#[test]
fn a_notice_goes_round_a_stopped_host_with_more_ranks_below_it_than_one_rank_can_take() {
    let mut simulation = job(0, 400, 32);
    let live = stop(&mut simulation, 400, 0..8);
    fail(&mut simulation, 40);
    assert!(time_to_hear(&mut simulation, &live, 40) < SECOND);
}

#[test]
fn a_rank_that_dies_beside_a_stopped_one_is_lost() {
    for_seeds(20, |seed, random| {
        let (mut simulation, size) = small_job(seed, random);
        let live = stop(&mut simulation, size, [random.u32(..3)]);
        let dead = any_of(&live, random);
        simulation.kill(dead);
        assert!(time_to_hear(&mut simulation, &live.without(&RankSet::of(dead)), dead) < SECOND);
        assert_eq!(reported_lost(&simulation, size), RankSet::of(dead));
    });
}

/// Any fault at any point, start-up included. Afterwards the network is sound and nobody is stopped.
#[test]
fn under_any_faults_only_the_dead_are_lost_and_the_living_agree() {
    for_seeds(30, |seed, random| {
        let (mut simulation, size) = (Simulation::new(seed), random.u32(2..20));
        simulation.options.fan_out = random.u32(2..5);
        simulation.options.unreachable = 3 * SECOND;
        simulation.set_delay(random.choice([1, 1, 10, 80]).unwrap() * MS);
        let mut late: Vec<_> = simulation.spawn(size).collect();
        random.shuffle(&mut late);
        let mut dead = RankSet::default();
        for _ in 0..random.u32(5..50) {
            let id = random.u32(..size);
            match random.u32(..14) {
                0 if simulation.lifeline(id).is_some() && dead.len() + 1 < size => {
                    simulation.kill(id);
                    dead.absorb(&RankSet::of(id));
                }
                1 | 2 => simulation.reset_connections(id),
                3 => simulation.partition((0..size).filter(|_| random.bool()).collect()),
                4 => simulation.heal(),
                5 => simulation.set_stopped(id, true),
                6 => simulation.set_stopped(id, false),
                7 => fail(&mut simulation, id),
                8 => {
                    let limit = random.bool().then(|| random.u64(1..9));
                    simulation.act(id, |_, replicas| replicas.own_mut().set_hold(id, limit));
                }
                _ => late
                    .drain(..late.len().min(random.usize(1..8)))
                    .for_each(|id| simulation.enter(id)),
            }
            simulation.run_for(random.choice([0, 1, 3, 20, 100, 1000]).unwrap() * MS);
        }
        simulation.heal();
        late.into_iter().for_each(|id| simulation.enter(id));
        (0..size).for_each(|id| simulation.set_stopped(id, false));
        simulation.run_for(5 * SECOND);
        // One that had not got the run's id when rank 0 died cannot be told from another run's rank.
        let is_known = |&id: &u32| simulation.lifeline(id).is_some_and(|it| it.run().is_some());
        let live: RankSet = (0..size).filter(is_known).collect();
        assert!(dead.contains(0) || live == RankSet::all(size).without(&dead));
        if live.is_empty() {
            return assert!(reported_lost(&simulation, size).without(&dead).is_empty());
        }
        let last = any_of(&live, random);
        simulation.post(last, Fact::Cause(error_of(last, Duration::ZERO)));
        simulation.run_for(5 * SECOND);
        let agreed = simulation.replicas(last).own();
        assert_eq!(live.without(agreed.heard()), RankSet::default());
        assert_eq!(agreed.conflict(), None);
        for id in live.iter() {
            assert_eq!(
                simulation.replicas(id).own().facts(ALL_TOPICS),
                agreed.facts(ALL_TOPICS),
                "rank {id}"
            );
        }
        assert_eq!(
            reported_lost(&simulation, size).without(&dead),
            RankSet::default()
        );
        assert!(simulation.most_neighbours() <= MOST_NEIGHBOURS);
    });
}

#[test]
fn ranks_that_go_from_guard_to_guard_at_their_own_pace_are_never_lost() {
    // Of these, 157, 189 and 826 have a reset swallow the first words on a connection, or a redial.
    for_seeds_in((0..15).chain([157, 189, 826]), |seed, random| {
        let (mut simulation, size) = (Simulation::new(seed), random.u32(2..12));
        simulation.options.fan_out = random.u32(2..5);
        let ids = simulation.spawn(size);
        join(&mut simulation, ids);
        let mut steps: Vec<_> = (0..size).flat_map(|id| [id; 3]).collect();
        random.shuffle(&mut steps);
        for id in steps {
            if random.u32(..4) == 0 {
                simulation.reset_connections(random.u32(..size));
            }
            simulation.finish(id);
            simulation.enter(id);
            simulation.run_for(random.choice([0, 0, 1, 5, 300]).unwrap() * MS);
        }
        assert_falls_silent(&mut simulation);
        assert_eq!(reported_lost(&simulation, size), RankSet::default());
        for own in (0..size).map(|id| simulation.replicas(id).own()) {
            assert!(own.joined().covers(size) && own.conflict().is_none() && own.gone().is_empty());
        }
    });
}

#[test]
fn a_rank_leaves_as_soon_as_its_goodbye_is_taken() {
    let mut simulation = job(0, 7, 2);
    for id in [1, 6, 0] {
        simulation.finish(id);
        simulation.run_for(20 * MS);
        assert!(
            simulation.lifeline(id).is_none() && simulation.replicas(3).own().gone().contains(id)
        );
    }
}

#[test]
fn a_straggler_is_heard_and_missed_by_the_ranks_in_later_guards() {
    for_seeds(20, |seed, random| {
        let (mut simulation, size) = small_job(seed, random);
        let straggler = if random.bool() { 0 } else { random.u32(..size) };
        let others = RankSet::all(size).without(&RankSet::of(straggler));
        let later = random.u32(1..4);
        for _ in 0..later {
            others.iter().for_each(|id| simulation.finish(id));
            others.iter().for_each(|id| simulation.enter(id));
            simulation.run_for(2 * SECOND);
        }
        let holder = any_of(&others, random);
        simulation.act(holder, |_, replicas| {
            replicas.own_mut().set_hold(holder, Some(7))
        });
        simulation.run_for(100 * MS);
        assert_eq!(
            simulation.replicas(straggler).of(later).unwrap().holders(),
            RankSet::of(holder)
        );
        fail(&mut simulation, straggler);
        simulation.kill(straggler);
        simulation.run_for(100 * MS);
        for replicas in others.iter().map(|id| simulation.replicas(id)) {
            let earlier = replicas.of(0).unwrap();
            assert_eq!(earlier.finished(), &others);
            assert_eq!(earlier.lost(), &RankSet::of(straggler));
            assert_eq!(earlier.cause().unwrap().reporter, straggler);
            assert_eq!(replicas.own().cause(), None);
        }
    });
}

#[test]
fn a_rank_that_enters_a_guard_finds_its_straggler_at_once_and_with_no_rendezvous() {
    for straggler in [0, 1] {
        let mut simulation = job(0, 2, 32);
        simulation.is_rendezvous_up = false;
        simulation.finish(1 - straggler);
        simulation.enter(1 - straggler);
        simulation.run_for(20 * MS);
        simulation.kill(straggler);
        simulation.run_for(20 * MS);
        assert_eq!(reported_lost(&simulation, 2), RankSet::of(straggler));
    }
}

#[test]
fn a_straggler_looks_once_a_second_and_finds_a_rank_that_never_was_its_neighbour() {
    let mut simulation = job(0, 9, 2);
    for id in [6, 0, 1, 2, 3, 4, 5, 7] {
        simulation.finish(id);
        simulation.run_for(50 * MS);
    }
    let before = simulation.traffic();
    simulation.run_for(100 * SECOND);
    let after = simulation.traffic();
    assert!((90..=100).contains(&(after.lookups - before.lookups)));
    assert_eq!(after.connections, before.connections);
    simulation.enter(6);
    simulation.run_for(20 * SECOND);
    simulation.kill(8);
    simulation.run_for(20 * MS);
    assert_eq!(
        simulation.replicas(6).of(0).unwrap().lost(),
        &RankSet::of(8)
    );
}

#[test]
fn nothing_of_an_older_run_reaches_a_new_one_in_any_guard() {
    for_seeds(20, |seed, random| {
        let size = random.u32(2..8);
        let mut simulation = job(seed, size, 2);
        for _ in 0..random.u32(..3) {
            (0..size).for_each(|id| simulation.finish(id));
            join(&mut simulation, 0..size);
        }
        let survivor = random.u32(..size);
        for id in (0..size).filter(|&id| id != survivor) {
            match random.u32(..3) {
                0 => simulation.finish(id),
                1 => simulation.kill(id),
                _ => simulation.set_stopped(id, true),
            }
        }
        fail(&mut simulation, survivor);
        simulation.run_for(10 * MS);
        let new = simulation.spawn(size);
        for _ in 0..4 {
            join(&mut simulation, new.clone());
            // News keeps the old rank on the alert, and looking for ranks to tell.
            for limit in 1..4 {
                simulation.act(survivor, |_, replicas| {
                    replicas.own_mut().set_hold(survivor, Some(limit))
                });
                simulation.run_for(SECOND);
            }
            for replicas in new.clone().map(|id| simulation.replicas(id)) {
                let mut all = replicas
                    .others()
                    .map(|(_, other)| other)
                    .chain([replicas.own()]);
                assert!(
                    all.all(|replica| replica.cause().is_none() && replica.conflict().is_none())
                );
            }
            new.clone().for_each(|id| simulation.finish(id));
        }
    });
}

/// A rank that waits long for the others looks for its twin at intervals of seconds.
#[test]
fn a_run_that_has_failed_or_is_established_takes_no_newcomer_for_its_twin() {
    for_seeds(20, |seed, random| {
        let (mut simulation, size) = (Simulation::new(seed), random.u32(2..6));
        let old = simulation.spawn(size);
        (1..size).for_each(|id| simulation.enter(id));
        simulation.run_for(random.u32(50..9000) * MS);
        simulation.enter(0);
        let is_whole = |all: &Simulation, id| all.replicas(id).own().joined().covers(size);
        simulation.run_until(5 * SECOND, |all| old.clone().all(|id| is_whole(all, id)));
        let has_failed = random.bool();
        if has_failed {
            fail(&mut simulation, random.u32(..size));
        }
        simulation.run_for(if has_failed { 20 } else { 1100 } * MS);
        let new = simulation.spawn(size);
        new.clone().for_each(|id| simulation.enter(id));
        simulation.run_for(10 * SECOND);
        for id in old.chain(new.filter(|_| has_failed)) {
            assert_eq!(simulation.replicas(id).own().conflict(), None);
        }
    });
}

#[test]
fn a_survey_reaches_each_rank_behind_a_stopped_one_once() {
    for_seeds(10, |seed, random| {
        let (mut simulation, size) = small_job(seed, random);
        let live = stop(&mut simulation, size, [random.u32(..3)]);
        let origin = any_of(&live, random);
        simulation.act(origin, |lifeline, _| lifeline.start_survey(1));
        simulation.run_for(500 * MS);
        simulation.act(origin, |lifeline, _| {
            lifeline.ask_for_stacks(RankSet::all(size))
        });
        assert_falls_silent(&mut simulation);
        let mut answered = vec![origin];
        for news in simulation.news(origin) {
            let News::Positions {
                number: 1,
                positions,
            } = news
            else {
                panic!("{news:?}")
            };
            answered.extend(positions.iter().map(|position| position.rank));
        }
        answered.sort();
        assert_eq!(answered, live.iter().collect::<Vec<_>>());
        for id in live.iter().filter(|&id| id != origin) {
            assert_eq!(
                simulation.news(id),
                [News::Survey { origin, number: 1 }, News::ShowStacks]
            );
        }
    });
}

#[test]
fn a_query_gets_late_answers_from_behind_ranks_that_stop_at_any_point() {
    for_seeds(12, |seed, random| {
        let (mut simulation, size) = small_job(seed, random);
        let asker = random.u32(..size);
        let id = ask(&mut simulation, asker, 3 * SECOND);
        simulation.run_for(random.choice([0, 1, 2, 50]).unwrap() * MS);
        let live = stop(
            &mut simulation,
            size,
            (0..4.min(size)).filter(|&id| id != asker && random.bool()),
        );
        simulation.run_for(SECOND);
        for rank in live.iter() {
            assert!(
                matches!(simulation.news(rank), [News::Question { question, .. }] if question == b"where?")
            );
            simulation.act(rank, |lifeline, _| {
                lifeline.answer(id, vec![vec![rank as u8 % 2], vec![9]])
            });
        }
        let (answers, _) = answers(&mut simulation, asker, id);
        let with_parity = |parity| {
            (
                vec![parity as u8],
                live.iter()
                    .filter(|rank| rank % 2 == parity)
                    .collect::<RankSet>(),
            )
        };
        let mut items = vec![with_parity(0), with_parity(1), (vec![9], live.clone())];
        items.retain(|(_, ranks)| !ranks.is_empty());
        let unanswered = RankSet::all(size).without(&live);
        assert_eq!(
            answers,
            Answers {
                items,
                unanswered,
                cut: RankSet::default()
            }
        );
        assert_falls_silent(&mut simulation);
    });
}

#[test]
fn a_query_reaches_a_straggler_and_is_bounded_in_size() {
    let mut simulation = job(0, 18, 32);
    (0..17).for_each(|id| simulation.finish(id));
    join(&mut simulation, 0..17);
    simulation.run_for(SECOND);
    simulation.answerer =
        Box::new(|rank, _| Some(vec![vec![rank as u8; ITEM_LIMIT + usize::from(rank == 0)]]));
    let id = ask(&mut simulation, 0, 10 * SECOND);
    let (answers, _) = answers(&mut simulation, 0, id);
    let kept: RankSet = answers.items.iter().map(|(_, ranks)| ranks).collect();
    assert_eq!(kept.len() as usize, ANSWERS_LIMIT / ITEM_LIMIT - 1);
    assert_eq!(answers.cut, RankSet::all(18).without(&kept));
    assert!(answers.cut.contains(0) && answers.unanswered.is_empty());
    let long = simulation.act(0, |lifeline, _| {
        lifeline.ask(vec![0; QUESTION_LIMIT + 1], SECOND)
    });
    assert!(long.unwrap().unwrap_err().message().contains("too long"));
}

fn join_and_hear_round_a_stopped_root(size: u32) {
    let mut simulation = job(0, size, 32);
    assert!(simulation.most_neighbours() <= 34);
    let live = stop(&mut simulation, size, [0]);
    fail(&mut simulation, size - 1);
    assert!(time_to_hear(&mut simulation, &live, size - 1) < 300 * MS);
}

#[test]
fn three_levels_of_ranks_join_and_hear_round_a_stopped_root() {
    join_and_hear_round_a_stopped_root(2048);
}

#[test]
#[ignore = "takes 40 s unoptimised; make soak runs it"]
fn so_do_sixteen_thousand() {
    join_and_hear_round_a_stopped_root(16_384);
}

#[test]
fn a_job_that_is_slow_all_over_makes_few_detours() {
    let mut simulation = job(0, 200, 32);
    let before = simulation.traffic().connections;
    simulation.set_delay(300 * MS);
    fail(&mut simulation, 199);
    time_to_hear(&mut simulation, &RankSet::all(200), 199);
    let made = simulation.traffic().connections - before;
    assert!(made < 3 * 200, "{made} connections");
}

#[test]
fn a_rank_that_closes_its_descriptors_and_leaves_still_says_goodbye() {
    for leaver in 0..4 {
        let mut simulation = job(0, 4, 2);
        simulation.close_connections(leaver);
        simulation.finish(leaver);
        simulation.run_for(5 * SECOND);
        assert_eq!(reported_lost(&simulation, 4), RankSet::default());
        assert!((0..4).all(|id| simulation.replicas(id).own().finished().contains(leaver)));
    }
}

#[test]
fn a_straggler_brings_a_later_guards_failure_into_that_guard() {
    let mut simulation = job(0, 2, 32);
    simulation.finish(1);
    simulation.enter(1);
    simulation.run_for(20 * MS);
    simulation.kill(1);
    simulation.run_for(20 * MS);
    assert_eq!(simulation.replicas(0).own().cause(), None);
    simulation.finish(0);
    simulation.enter(0);
    assert_eq!(
        simulation.replicas(0).own().cause().map(|cause| cause.rank),
        Some(1)
    );
}

#[test]
fn a_straggler_that_was_stopped_for_long_is_bridged_as_it_goes_on() {
    let mut simulation = job(0, 2, 32);
    simulation.is_rendezvous_up = false;
    simulation.set_stopped(0, true);
    simulation.finish(1);
    simulation.enter(1);
    simulation.run_for(60 * SECOND);
    simulation.set_stopped(0, false);
    simulation.run_for(20 * MS);
    assert!(simulation.replicas(1).of(0).is_some());
}

#[test]
fn a_rank_that_regroups_joins_its_new_group_after_a_straggler_of_the_old_has_left() {
    let mut simulation = job(0, 2, 32);
    let other_group = simulation.spawn(2);
    join(&mut simulation, other_group);
    simulation.finish(1);
    simulation.enter(1);
    simulation.run_for(20 * MS);
    for id in [0, 3, 2] {
        simulation.finish(id);
        simulation.run_for(20 * MS);
    }
    simulation.enter(2);
    simulation.run_for(2 * SECOND);
    assert!(simulation.replicas(1).own().joined().covers(2));
}
