//! The policy alone, in a closed loop with a pool of workers. The simulator has the whole limiter.

use super::experiment::Backoff;
use super::*;
use crate::measure::samples::{Census, Ending, Sample};
use crate::units::{Requests, seconds};

const TICK: f64 = 0.025;
/// The endpoint that needs a worker, and one that a cache answers.
const POOL: u32 = 1;
const CACHE: u32 = 2;

struct Loop {
    auto: Auto,
    config: Config,
    published: Published,
    random: fastrand::Rng,
    now: f64,
    /// When each worker is next free.
    workers: Vec<f64>,
    work: f64,
    /// Added to every answer of the pool, at any load.
    extra: f64,
    failing: f64,
    in_flight: Vec<Sample>,
    waiting: u32,
    refused: u32,
}

impl Loop {
    /// Ten workers at 20 ms, after five seconds at half of their capacity.
    fn warm(seed: u64) -> Self {
        let config = Config::parse(br#"{"client": {"key": [{"header": "id"}]}}"#).unwrap();
        let mut this = Self {
            auto: Auto::default(),
            published: Limits::initial(&config).into(),
            config,
            random: fastrand::Rng::with_seed(seed),
            now: 1000.0,
            workers: vec![0.0; 10],
            work: 0.02,
            extra: 0.0,
            failing: 0.0,
            in_flight: Vec::new(),
            waiting: 0,
            refused: 0,
        };
        this.run(250.0, 5.0);
        this
    }

    fn bound(&self, endpoint: u32) -> Option<crate::admit::gate::limits::Bound> {
        Some(self.published.limits.bounds[self.published.profile(endpoint).bound()?])
    }

    fn working(&self, endpoint: u32) -> u32 {
        let open = |it: &&Sample| it.endpoint == endpoint && it.end().0 > self.now;
        self.in_flight.iter().filter(open).count() as u32
    }

    fn send(&mut self, endpoint: u32, end: f64, load: f64) {
        let failed = self.random.f64() < self.failing;
        let mut sample =
            Sample::new(Span::Answer, if failed { Ending::Failed } else { Ending::Served });
        (sample.start, sample.latency) = (seconds(self.now), seconds(end - self.now));
        (sample.endpoint, sample.client, sample.load) =
            (endpoint, self.random.u32(1..40), requests(load));
        self.in_flight.push(sample);
    }

    fn admit(&mut self) {
        while self.waiting > 0 {
            let (load, bound) = (f64::from(self.working(POOL) + 1), self.bound(POOL));
            if let Some(bound) = bound.filter(|bound| load > bound.limit.0.max(1.0)) {
                if bound.refuses != 0 && self.waiting > bound.max_waiting {
                    self.refused += self.waiting - bound.max_waiting;
                    self.waiting = bound.max_waiting;
                }
                return;
            }
            self.waiting -= 1;
            let worker = self.workers.iter_mut().min_by(|a, b| a.total_cmp(b)).unwrap();
            *worker = worker.max(self.now) + self.work * (0.7 + 0.6 * self.random.f64());
            let end = *worker + self.extra;
            self.send(POOL, end, bound.map_or(0.0, |_| load));
        }
    }

    /// Offers the pool this rate, and the cache a steady one.
    fn run(&mut self, rate: f64, duration: f64) {
        for _ in 0..(duration / TICK) as u32 {
            let refused = self.refused;
            for _ in 0..50 {
                self.now += TICK / 50.0;
                self.waiting += u32::from(self.random.f64() < rate * TICK / 50.0);
                self.admit();
                if self.random.f64() < 200.0 * TICK / 50.0 {
                    let end = self.now + 0.001 + 0.001 * self.random.f64();
                    self.send(CACHE, end, 0.0);
                }
            }
            self.step(self.refused - refused);
        }
    }

    fn step(&mut self, refused: u32) {
        let now = seconds(self.now);
        let mut seen =
            Observation { now, wall_clock: now, elapsed: seconds(TICK), ..Observation::default() };
        seen.seen.samples = self.in_flight.extract_if(.., |it| it.end() <= now).collect();
        seen.seen.samples.sort_by(|a, b| a.end().0.total_cmp(&b.end().0));
        seen.seen.census = [POOL, CACHE]
            .map(|endpoint| Census {
                endpoint,
                working: self.working(endpoint),
                ..Census::zeroed()
            })
            .into();
        seen.seen.totals.counts.refused_by_bound = requests(refused.into());
        if let Some(index) = self.published.profile(POOL).bound() {
            seen.waiting[index] = self.waiting;
        }
        self.auto.step(&self.config, TokenRate::INFINITY, &seen);
        self.published = Limits::initial(&self.config).into();
        self.auto.restrict(&self.config, &mut self.published);
    }
}

fn each_seed(test: impl Fn(Loop)) {
    (0..10).map(Loop::warm).for_each(test);
}

#[test]
fn an_overload_is_held_just_above_the_workers_and_spares_the_cache() {
    each_seed(|mut it| {
        it.run(1000.0, 6.0);
        let bound = it.bound(POOL).unwrap();
        assert!((requests(10.0)..requests(18.0)).contains(&bound.limit), "{bound:?}");
        assert!(it.refused > 2000 && it.bound(CACHE).is_none());
        assert_eq!(it.auto.report().condition, Condition::Overloaded);
    });
}

#[test]
fn a_burst_waits_and_is_not_refused() {
    each_seed(|mut it| {
        it.run(1000.0, 0.4);
        assert!(it.waiting > 0);
        it.run(250.0, 3.0);
        assert_eq!((it.waiting, it.refused), (0, 0));
    });
}

#[test]
fn the_bound_follows_capacity_up_and_is_lifted_when_unused() {
    each_seed(|mut it| {
        it.run(1500.0, 4.0);
        it.workers.extend([0.0; 10]);
        it.run(1500.0, 2.0);
        assert!(it.bound(POOL).unwrap().limit > requests(20.0));
        it.run(250.0, 8.0);
        assert_eq!(it.published.limits.in_flight(), Requests::INFINITY);
    });
}

#[test]
fn an_upstream_that_is_slower_at_any_load_loses_nothing() {
    each_seed(|mut it| {
        it.extra = 0.3;
        it.run(250.0, 10.0);
        assert_eq!((it.waiting, it.refused), (0, 0));
    });
}

#[test]
fn a_pause_loses_nothing() {
    each_seed(|mut it| {
        it.workers.fill(it.now + 0.4);
        it.run(250.0, 5.0);
        assert_eq!((it.waiting, it.refused), (0, 0));
    });
}

#[test]
fn errors_that_load_does_not_cause_lose_nothing_and_are_explained() {
    each_seed(|mut it| {
        it.config = Config::parse(br#"{"adapt": {"error_rate": 0.05}}"#).unwrap();
        it.failing = 0.3;
        it.run(250.0, 10.0);
        assert_eq!((it.waiting, it.refused), (0, 0));
        assert_eq!(it.auto.report().excuse, Some(Unrelieved::NoEffect));
    });
}

#[test]
fn a_new_leader_carries_on_with_the_bound() {
    each_seed(|mut it| {
        it.run(1000.0, 4.0);
        it.auto = Auto::resume(&it.auto.learned(), Some(&it.published), seconds(it.now));
        it.run(1000.0, 1.0);
        assert!(it.working(POOL) < 20 && it.bound(CACHE).is_none());
    });
}

#[test]
fn each_experiment_that_changes_nothing_doubles_the_pause() {
    let (mut backoff, mut now) = (Backoff::default(), seconds(1000.0));
    let pauses = [(); 4].map(|()| {
        backoff.lengthen(seconds(0.25), now);
        now = backoff.until;
        backoff.pause.0
    });
    assert_eq!(pauses, [2.0, 4.0, 8.0, 16.0]);
}
