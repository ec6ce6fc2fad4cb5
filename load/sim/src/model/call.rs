//! A kind of request, and the work that one of them gives the upstream.

use crate::model::Curve;
use rand::{Rng, SeedableRng, rngs::SmallRng};
use rand_distr::StandardNormal;
use serde::{Deserialize, Serialize};

/// A log-normal length of time.
#[derive(Clone, Copy, Debug)]
pub struct Time {
    pub mean: f64,
    pub sigma: f64,
}

impl Time {
    pub const fn around(mean: f64) -> Self {
        Self { mean, sigma: 0.3 }
    }

    pub const fn exactly(mean: f64) -> Self {
        Self { mean, sigma: 0.0 }
    }

    pub fn median(median: f64, sigma: f64) -> Self {
        Self { mean: median * (sigma * sigma / 2.0).exp(), sigma }
    }

    /// The time that lies `z` standard deviations up.
    pub fn at(self, z: f64) -> f64 {
        self.mean * (self.sigma * (z - self.sigma / 2.0)).exp()
    }

    /// Cut at one in 30,000, so that no draw makes a run last an hour.
    pub(super) fn draw(self, rng: &mut SmallRng) -> f64 {
        self.at(rng.sample::<f64, _>(StandardNormal).min(4.0))
    }
}

/// When the body of a response comes. `T` is a length of time.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub enum Body<T> {
    /// With the headers.
    Whole,
    /// For this long after the work is done, using no worker: server-sent events or a slow reader.
    Trailing(T),
    /// While the work goes on, as a language model's does. The headers come as the work starts.
    Generated,
}

/// This share of calls is given up after a time, however well the upstream is doing.
#[derive(Clone, Copy, Debug)]
pub struct Cancels {
    pub share: f64,
    pub after: Time,
}

/// One endpoint as one group of clients uses it. Calls may share a path and differ in cost.
#[derive(Clone, Debug)]
pub struct Call {
    /// `{id}` stands for a number, `{uuid}` for a UUID and `{slug}` for words with no digits.
    pub path: String,
    /// Its part in the group's requests, relative to the other calls.
    pub weight: Curve,
    /// An index into [`Scenario::pools`](crate::model::Scenario::pools).
    pub pool: Option<usize>,
    /// On a worker, or just waiting if it has no pool.
    pub time: Time,
    /// Multiplies `time`.
    pub slowdown: Curve,
    /// How long the client takes to send its body. The upstream starts when that ends.
    pub upload: Option<Time>,
    pub body: Body<Time>,
    pub cancels: Option<Cancels>,
    pub grpc: bool,
    /// This share does its work and is answered 500, at any load.
    pub error_share: f64,
    /// False for calls that could not be answered 200 in time even by an idle upstream.
    pub scored: bool,
}

impl Call {
    /// The path and time of every ordinary request in the like-request scenarios.
    pub const USUAL_PATH: &str = "/api";
    pub const USUAL_TIME: Time = Time::around(0.02);

    pub fn usual() -> Self {
        Self::new(Self::USUAL_PATH, Self::USUAL_TIME).on(0)
    }

    /// A plain GET that uses no pool.
    pub fn new(path: &str, time: Time) -> Self {
        Self {
            path: path.into(),
            weight: Curve::flat(1.0),
            pool: None,
            time,
            slowdown: Curve::flat(1.0),
            upload: None,
            body: Body::Whole,
            cancels: None,
            grpc: false,
            error_share: 0.0,
            scored: true,
        }
    }

    pub fn on(self, pool: usize) -> Self {
        Self { pool: Some(pool), ..self }
    }

    pub fn weighted(self, weight: f64) -> Self {
        Self { weight: Curve::flat(weight), ..self }
    }

    pub fn unscored(self) -> Self {
        Self { scored: false, ..self }
    }

    /// The worker time that one sent at `time` takes on average, on a healthy pool.
    pub fn work(&self, time: f64) -> f64 {
        self.pool.map_or(0.0, |_| self.time.mean * self.slowdown.at(time))
    }

    /// Whether a body follows the request's headers.
    pub fn has_body(&self) -> bool {
        self.upload.is_some() || self.grpc || matches!(self.body, Body::Generated)
    }

    pub fn method(&self) -> &'static str {
        if self.has_body() { "POST" } else { "GET" }
    }

    pub fn request_type(&self) -> Option<&'static str> {
        match self {
            Self { grpc: true, .. } => Some("application/grpc"),
            Self { upload: Some(_), .. } => Some("application/octet-stream"),
            _ => self.has_body().then_some("application/json"),
        }
    }

    pub fn response_type(&self) -> &'static str {
        match self.body {
            _ if self.grpc => "application/grpc",
            Body::Whole => "application/json",
            Body::Trailing(_) if self.pool.is_some() => "application/octet-stream",
            Body::Trailing(_) | Body::Generated => "text/event-stream",
        }
    }

    pub(super) fn job(&self, at: f64, rng: &mut SmallRng) -> Job {
        Job {
            pool: self.pool,
            time: self.time.draw(rng) * self.slowdown.at(at),
            fails: rng.random_bool(self.error_share),
            body: match self.body {
                Body::Whole => Body::Whole,
                Body::Trailing(time) => Body::Trailing(time.draw(rng)),
                Body::Generated => Body::Generated,
            },
        }
    }

    /// The path with its variables filled in, the same for the same `seed`.
    pub fn path_for(&self, seed: u64) -> String {
        let rng = &mut SmallRng::seed_from_u64(seed);
        let segments = self.path.split('/').map(|segment| match segment {
            "{id}" => rng.random_range(1..1_000_000).to_string(),
            "{uuid}" => {
                let hex = format!("{:032x}", rng.random::<u128>());
                [0..8, 8..12, 12..16, 16..20, 20..32].map(|part| &hex[part]).join("-")
            }
            "{slug}" => [(); 3].map(|()| WORDS[rng.random_range(0..WORDS.len())]).join("-"),
            _ => segment.into(),
        });
        segments.collect::<Vec<_>>().join("/")
    }
}

/// The `grpc-status` that stands for one of the upstream's HTTP statuses.
pub fn grpc_status(status: u16) -> &'static str {
    const OK: &str = "0";
    const INTERNAL: &str = "13";
    const UNAVAILABLE: &str = "14";
    match status {
        200 => OK,
        503 => UNAVAILABLE,
        _ => INTERNAL,
    }
}

const WORDS: [&str; 24] = [
    "amber", "birch", "cedar", "delta", "ember", "fern", "grove", "harbor", "iris", "jade", "kelp",
    "lunar", "maple", "north", "olive", "pearl", "quartz", "river", "slate", "tulip", "umber",
    "violet", "willow", "zinc",
];

/// What the upstream does with one request. A proxy cannot see this.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub struct Job {
    pub pool: Option<usize>,
    pub time: f64,
    pub fails: bool,
    pub body: Body<f64>,
}

impl Job {
    /// One of [`Call::usual`].
    pub fn usual(seed: u64) -> Self {
        Call::usual().job(0.0, &mut SmallRng::seed_from_u64(seed))
    }

    /// How long the body lasts once the work is done.
    pub fn trailing(&self) -> f64 {
        if let Body::Trailing(time) = self.body { time } else { 0.0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_variable_is_filled_in() {
        let call = Call::new("/a/{id}/{uuid}/{slug}", Time::exactly(1.0));
        let path = call.path_for(1);
        let ["", "a", id, uuid, slug] = path.split('/').collect::<Vec<_>>()[..] else {
            panic!("{path}");
        };
        assert!(id.parse::<u32>().is_ok() && uuid.len() == 36, "{path}");
        assert!(slug.chars().all(|c| c.is_ascii_lowercase() || c == '-'), "{path}");
        assert_eq!(path, call.path_for(1));
        assert_ne!(path, call.path_for(2));
    }
}
