//! Seeded random services, so that a limiter is not tuned to the named ones.
//!
//! Even numbers are healthy and odd ones overloaded. A world keeps the shape of the named mixed
//! scenarios, and stretches time to suit its slowest endpoint.

use super::services::{DISTURBED, DURATION, group, service};
use crate::model::{Body, Call, Cancels, Curve, Order, Phase, Pool, Role, Scenario, Target, Time};
use rand::{Rng, SeedableRng, rngs::SmallRng, seq::IndexedRandom};

/// These two keep a world cheap to simulate.
const MOST_CALM_REQUESTS: f64 = 20_000.0;
const MOST_WORKER_SECONDS: f64 = 3_000.0;
const LONG_RUN: f64 = 600.0;

const NOUNS: [&str; 10] =
    ["users", "orders", "items", "posts", "files", "teams", "carts", "plans", "jobs", "tags"];
const ACTIONS: [&str; 3] = ["", "/history", "/export"];
const VARIABLES: [&str; 5] = ["", "", "/{id}", "/{uuid}", "/{slug}"];

/// The world of this number, which is the same on every run.
pub fn world(number: u64) -> Scenario {
    let mut draw = Draw(SmallRng::seed_from_u64(number ^ 0x0077_6f72_6c64));
    let healthy = number.is_multiple_of(2);
    let pools = draw.0.random_range(usize::from(!healthy)..=3);
    let calls = draw.endpoints(pools);
    let mut world = service(&format!("world-{number}"), "", []);
    draw.stretch(&mut world, &calls);
    draw.clients(&mut world, &calls);
    let mut events = draw.ordinary_events(&mut world);
    let used = calls.iter().filter_map(|call| call.pool).max().map_or(0, |last| last + 1);
    world.pools = (0..used).map(|pool| draw.pool(&world, pool)).collect();
    events.extend(draw.pauses(&mut world));
    world.target = if healthy { Target::Healthy } else { Target::NearReference };
    events.insert(0, if healthy { "healthy".into() } else { draw.overload(&mut world) });
    world.proxies = if draw.chance(0.3) { draw.0.random_range(2..=10) } else { 1 };
    let most_workers = MOST_WORKER_SECONDS / world.duration / world.proxies as f64;
    world.workers_per_proxy = draw.count(1.0, most_workers.clamp(1.0, 16.0));
    world.about = describe(&world, &events);
    world
}

fn describe(world: &Scenario, events: &[String]) -> String {
    let pool = |pool: &Pool| format!("{} {:?}", pool.phases[0].workers, pool.order);
    format!(
        "{}: {:.0}/s, {} endpoints, pools [{}], {}x{} proxy, {:.0} s",
        events.join(", "),
        calm_rate(world),
        world.groups[0].calls.len(),
        world.pools.iter().map(pool).collect::<Vec<_>>().join(", "),
        world.proxies,
        world.workers_per_proxy,
        world.duration,
    )
}

fn calm_rate(world: &Scenario) -> f64 {
    world.rates(0.0).map(|(_, rate)| rate).sum()
}

fn midway(world: &Scenario) -> f64 {
    world.disturbed.start.midpoint(world.disturbed.end)
}

struct Draw(SmallRng);

impl Draw {
    fn chance(&mut self, chance: f64) -> bool {
        self.0.random_bool(chance)
    }

    /// Log-uniform.
    fn between(&mut self, low: f64, high: f64) -> f64 {
        low * (high / low).powf(self.0.random())
    }

    fn count(&mut self, low: f64, high: f64) -> usize {
        self.between(low, high).round() as usize
    }

    fn one_of<T: Clone>(&mut self, choices: &[T]) -> T {
        choices.choose(&mut self.0).expect("there is a choice").clone()
    }

    /// The first endpoints take a pool each, so that none is idle.
    fn endpoints(&mut self, pools: usize) -> Vec<Call> {
        let count = self.count(1.0, 30.0);
        let fastest = self.between(0.001, 0.05);
        let slowest = self.between(fastest * 2.0, 10.0);
        let prefix = self.one_of(&["", "/api", "/api/v2"]);
        let grpc = self.chance(0.1);
        let mut endpoint = |nth: usize| {
            let (noun, action) = (NOUNS[nth % NOUNS.len()], ACTIONS[nth / NOUNS.len()]);
            let path = if grpc {
                format!("/shop.{noun}/Get{}", action.trim_start_matches('/'))
            } else {
                format!("{prefix}/{noun}{}{action}", self.one_of(&VARIABLES))
            };
            let mean = self.between(fastest, slowest);
            let heavy_tail = mean < 1.0 && self.chance(0.15);
            let sigma = if heavy_tail { self.between(1.0, 1.5) } else { self.between(0.15, 0.8) };
            let pool = if nth < pools {
                Some(nth)
            } else {
                (pools > 0 && self.chance(0.65)).then(|| self.0.random_range(0..pools))
            };
            // Slow endpoints are called less often.
            let weight = self.between(0.1, 1.0) * (fastest / mean).sqrt();
            let call = Call::new(&path, Time { mean, sigma }).weighted(weight);
            self.habits(Call { pool, grpc, ..call })
        };
        (0..count).map(&mut endpoint).collect()
    }

    /// Perhaps makes a call an upload, a stream, or one that is often cancelled.
    fn habits(&mut self, mut call: Call) -> Call {
        let lasting = Time::median(self.between(0.1, 2.0), self.between(0.4, 1.0));
        match self.0.random_range(0..100) {
            0..7 => call.upload = Some(lasting),
            7..14 => {
                let after = Time { mean: call.time.mean * self.between(0.3, 1.0), sigma: 0.5 };
                call.cancels = Some(Cancels { share: self.between(0.05, 0.6), after });
            }
            14..19 => call.body = Body::Trailing(lasting),
            19..35 if call.pool.is_some() && call.time.mean > 0.5 => call.body = Body::Generated,
            _ => {}
        }
        call
    }

    /// A disturbance lasts at least ten of the slowest requests.
    fn stretch(&mut self, world: &mut Scenario, calls: &[Call]) {
        let slowest = calls.iter().map(|call| call.time.mean).fold(0.0, f64::max);
        let needed = (10.0 * slowest / (DISTURBED.end - DISTURBED.start)).max(1.0);
        let factor = if self.chance(0.05) { LONG_RUN / DURATION } else { needed };
        world.duration *= factor;
        world.disturbed = DISTURBED.start * factor..DISTURBED.end * factor;
        world.scoring.from *= factor;
        world.scoring.window *= factor;
    }

    /// The quiet clients, then a few heavy ones with a mix of their own.
    fn clients(&mut self, world: &mut Scenario, calls: &[Call]) {
        let most = MOST_CALM_REQUESTS / world.duration;
        let rate = self.between(most / 20.0, most).max(5.0);
        let heavy_part = self.0.random_range(0.3..0.7);
        let (quiet, heavy) = (self.count(10.0, 300.0), self.count(1.0, 6.0));
        let each = |part: f64, clients: usize| Curve::flat(rate * part / clients as f64);
        let reweigh =
            |call: &Call| call.clone().weighted(call.weight.peak() * self.between(0.5, 2.0));
        let own_mix: Vec<_> = calls.iter().map(reweigh).collect();
        world.groups = vec![
            group(Role::Quiet, quiet, each(1.0 - heavy_part, quiet), calls),
            group(Role::Heavy, heavy, each(heavy_part, heavy), own_mix),
        ];
    }

    /// Changes that the pools are then sized to take.
    fn ordinary_events(&mut self, world: &mut Scenario) -> Vec<String> {
        let span = world.disturbed.clone();
        let mut events = Vec::new();
        let endpoints = world.groups[0].calls.len();
        if endpoints > 1 && self.chance(0.35) {
            let (nth, factor) = (self.0.random_range(0..endpoints), self.between(3.0, 20.0));
            for call in world.groups.iter_mut().map(|group| &mut group.calls[nth]) {
                call.weight = Curve::pulse(call.weight.peak(), call.weight.peak() * factor, &span);
            }
            events.push("mix shifts".into());
        }
        if self.chance(0.25) {
            let nth = self.0.random_range(0..endpoints);
            let most = 10.0 / world.groups[0].calls[nth].time.mean;
            let factor = self.between(2.0, 20.0).min(most);
            for group in &mut world.groups {
                group.calls[nth].slowdown = Curve::pulse(1.0, factor, &span);
            }
            events.push("an endpoint slows".into());
        }
        events
    }

    /// Under half busy at its busiest, with room enough that chance alone seldom makes a queue.
    fn pool(&mut self, world: &Scenario, index: usize) -> Pool {
        let busy = world.demand_on(index, 0.0).max(world.demand_on(index, midway(world)));
        let workers = (busy / self.0.random_range(0.25..0.5)).max(busy + 3.5 * busy.sqrt() + 1.5);
        let order = self.one_of(&[Order::Fifo, Order::Fifo, Order::Random, Order::SharedCpu]);
        Pool { order, ..Pool::of(workers.ceil() as usize) }
    }

    /// Answers then get as much longer as a pause and the queue behind it take.
    fn pauses(&mut self, world: &mut Scenario) -> Option<String> {
        let pool = world.pools.first_mut().filter(|_| self.chance(0.2))?;
        let length = self.between(0.05, 0.5);
        // No request should meet more than one or two.
        let period = self.between(4.0, 15.0) * world.duration / DURATION;
        let starts = (1..).map(|nth| f64::from(nth) * period).take_while(|&at| at < world.duration);
        pool.pauses = starts.map(|at| at..at + length).collect();
        world.scoring.in_time += 1.5 * length;
        Some(format!("{:.0} ms pauses", length * 1e3))
    }

    /// Makes the demand on one pool 1.3 to 3 times what it can do.
    fn overload(&mut self, world: &mut Scenario) -> String {
        let (span, midway) = (world.disturbed.clone(), midway(world));
        let index = self.0.random_range(0..world.pools.len());
        let healthy = world.pools[index].phases[0];
        let (busy, severity) = (world.demand_on(index, midway), self.between(1.3, 3.0));
        let wanted = severity * healthy.workers as f64;
        // Loses workers if it has enough, and otherwise slows.
        let shrunk = {
            let workers = (busy / severity).ceil();
            Phase { slowdown: severity * workers / busy, ..Phase::healthy(workers as usize) }
        };
        let on_pool = world.groups[1].calls.iter().filter(|call| call.pool == Some(index));
        let calls: Vec<_> = on_pool.cloned().collect();
        let costliest = calls.iter().max_by(|a, b| a.time.mean.total_cmp(&b.time.mean));
        let costliest = costliest.expect("every pool has an endpoint").clone();
        let most_extra = 2.0 * MOST_CALM_REQUESTS / (span.end - span.start);
        let weights: f64 = calls.iter().map(|call| call.weight.at(midway)).sum();
        let work: f64 = calls.iter().map(|call| call.weight.at(midway) * call.work(midway)).sum();
        let surge = (wanted - busy) * weights / work;
        let mut join = |clients: usize, rate: f64, calls: Vec<Call>| {
            let rate = Curve::pulse(0.0, rate / clients as f64, &span);
            world.groups.push(group(Role::Heavy, clients, rate, calls));
        };
        let mut suffer =
            |phase| world.pools[index].phases = Pool::pulse(healthy, phase, &span).phases;
        let trouble = match self.0.random_range(0..5) {
            0 if wanted / busy <= 10.0 => {
                suffer(Phase { slowdown: wanted / busy, ..healthy });
                "slowdown"
            }
            0 | 1 if shrunk.slowdown <= 10.0 => {
                suffer(shrunk);
                "fewer workers"
            }
            2 if surge <= most_extra => {
                join(self.count(3.0, 20.0), surge, calls);
                "surge"
            }
            _ => {
                // On a path that others use, but perhaps at a greater cost.
                let usual = costliest.work(midway);
                let dearer = if self.chance(0.4) { self.between(2.0, 20.0) } else { 1.0 };
                let least = (wanted - busy) / most_extra;
                let mean = (usual * dearer).min(usual.max(2.0)).max(least);
                let time = Time { mean, ..costliest.time };
                let call = Call { time, slowdown: Curve::flat(1.0), ..costliest };
                join(self.count(1.0, 3.0), (wanted - busy) / mean, vec![call]);
                "hog"
            }
        };
        format!("{trouble} x{severity:.1} on pool {index}")
    }
}
