//! Proxies that never adapt, modelled on Envoy's `local_ratelimit` and circuit breaker.

use crate::model::Scenario;
use crate::{Arrival, Decision, Proxy, Stream};
use std::collections::HashMap;

/// The default admits everything.
#[derive(Default)]
pub struct Fixed {
    quota: Option<Bucket>,
    clients: HashMap<u64, Bucket>,
    ceiling: Option<Bucket>,
    most_in_flight: Option<usize>,
    in_flight: usize,
}

impl Fixed {
    /// 570/s with a burst of 100 for the standard upstream, and in proportion for others.
    pub fn rate(scenario: &Scenario) -> Self {
        let capacity = scenario.capacity(&(0.0..1.0)) / scenario.proxies as f64;
        let ceiling = Bucket::new(0.95 * capacity, (capacity / 6.0).max(10.0));
        Self { ceiling: Some(ceiling), ..Self::quotas(scenario) }
    }

    /// 40 requests in flight for the standard upstream, and in proportion for others.
    pub fn concurrency(scenario: &Scenario) -> Self {
        let most = (scenario.workers().max(1) * 10).div_ceil(3 * scenario.proxies);
        Self { most_in_flight: Some(most), ..Self::quotas(scenario) }
    }

    fn quotas(scenario: &Scenario) -> Self {
        let quota =
            scenario.numbers.map(|numbers| Bucket::new(numbers.quota, numbers.quota_burst.into()));
        Self { quota, ..Self::default() }
    }
}

impl Proxy for Fixed {
    fn request_headers(&mut self, now: f64, _: Stream, arrival: Arrival) -> Decision {
        let client = arrival.request.id;
        let admitted =
            self.quota.is_none_or(|quota| self.clients.entry(client).or_insert(quota).take(now))
                && self.ceiling.as_mut().is_none_or(|ceiling| ceiling.take(now))
                && self.most_in_flight.is_none_or(|most| self.in_flight < most);
        self.in_flight += usize::from(admitted);
        if admitted { Decision::Forward } else { Decision::Refuse }
    }

    fn response_end(&mut self, now: f64, stream: Stream, _status: u16) {
        self.hang_up(now, stream);
    }

    fn hang_up(&mut self, _now: f64, _: Stream) {
        self.in_flight -= 1;
    }

    fn describe(&self) -> String {
        format!("{} in flight", self.in_flight)
    }
}

#[derive(Clone, Copy)]
struct Bucket {
    rate: f64,
    burst: f64,
    full_at: f64,
}

impl Bucket {
    fn new(rate: f64, burst: f64) -> Self {
        Self { rate, burst, full_at: 0.0 }
    }

    fn take(&mut self, now: f64) -> bool {
        let allowed = (self.full_at - now) * self.rate + 1.0 <= self.burst;
        if allowed {
            self.full_at = self.full_at.max(now) + 1.0 / self.rate;
        }
        allowed
    }
}
