//! The policy in a closed loop with a pool of workers and a plain queue.

use crate::admit::gate::limits::{Bound, Limits, Published};
use crate::config::Config;
use crate::measure::samples::{Census, Ending, Sample, Span};
use crate::policy::auto::Auto;
use crate::policy::{Observation, Policy};
use crate::units::{TokenRate, requests, seconds};

const TICK: f64 = 0.025;
/// The endpoint that needs a worker, and one that a cache answers.
pub const POOL: u32 = 1;
pub const CACHE: u32 = 2;

pub struct Loop {
    pub auto: Auto,
    pub config: Config,
    pub published: Published,
    random: fastrand::Rng,
    pub now: f64,
    /// When each worker is next free.
    pub workers: Vec<f64>,
    work: f64,
    /// Added to every answer of the pool, at any load.
    pub extra: f64,
    pub failing: f64,
    in_flight: Vec<Sample>,
    pub waiting: u32,
    pub refused: u32,
}

impl Loop {
    /// Ten workers at 20 ms, after five seconds at half of their capacity.
    pub fn warm(seed: u64) -> Self {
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

    pub fn bound(&self, endpoint: u32) -> Option<Bound> {
        Some(self.published.limits.bounds[self.published.profile(endpoint).bound()?])
    }

    pub fn working(&self, endpoint: u32) -> u32 {
        let open = |it: &&Sample| it.endpoint == endpoint && it.end().0 > self.now;
        self.in_flight.iter().filter(open).count() as u32
    }

    fn send(&mut self, endpoint: u32, end: f64) {
        let failed = self.random.f64() < self.failing;
        let mut sample =
            Sample::new(Span::Answer, if failed { Ending::Failed } else { Ending::Served });
        (sample.start, sample.latency) = (seconds(self.now), seconds(end - self.now));
        (sample.endpoint, sample.client) = (endpoint, self.random.u32(1..40));
        sample.held = sample.latency;
        self.in_flight.push(sample);
    }

    /// It gave up its place when it was overdue.
    pub fn end_hung_request(&mut self, age: f64) {
        let mut sample = Sample::new(Span::Answer, Ending::Served);
        (sample.start, sample.latency) = (seconds(self.now - age), seconds(age));
        (sample.endpoint, sample.held) = (POOL, seconds(1.0));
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
            self.send(POOL, end);
        }
    }

    /// Offers the pool this rate, and the cache a steady one.
    pub fn run(&mut self, rate: f64, duration: f64) {
        for _ in 0..(duration / TICK) as u32 {
            let refused = self.refused;
            for _ in 0..50 {
                self.now += TICK / 50.0;
                self.waiting += u32::from(self.random.f64() < rate * TICK / 50.0);
                self.admit();
                if self.random.f64() < 200.0 * TICK / 50.0 {
                    let end = self.now + 0.001 + 0.001 * self.random.f64();
                    self.send(CACHE, end);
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
        let count = |it: &Sample| {
            let mut open = Sample::new(Span::Answer, Ending::Open);
            (open.start, open.latency, open.held) = (it.start, now - it.start, now - it.start);
            (open.endpoint, open.client) = (it.endpoint, it.client);
            Census { worker: 1, stamp: now, open, unanswered: 1 }
        };
        seen.seen.census = self.in_flight.iter().map(count).collect();
        seen.error_rate = Some(self.failing);
        seen.seen.totals.counts.refused_by_bound = requests(refused.into());
        if let Some(index) = self.published.profile(POOL).bound() {
            seen.waiting[index] = self.waiting;
        }
        self.auto.step(&self.config, TokenRate::INFINITY, &seen);
        self.published = Limits::initial(&self.config).into();
        self.auto.restrict(&self.config, &mut self.published);
    }
}
