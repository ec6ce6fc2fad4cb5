//! The limiter's own code as a fleet on a simulated clock. A real store runs the real scripts,
//! changed only to read that clock, and to keep keys while the simulation falls behind real time.

use super::{Flow, SECRET, Store, Tally};
use anyhow::Result;
use derive_more::Deref;
use redis::{ConnectionLike, Value};
use std::collections::VecDeque;
use tidegate::runtime::status::LimiterStatus;
use tidegate::testing::{ID, Proxy, START};
use tidegate::units::seconds;

pub const STEP: f64 = 0.005;
const WORKERS: usize = 2;
const SIMULATED_TIME: [(&str, &str); 2] = [
    ("redis.call('TIME')", "redis.call('MGET', 'seconds', 'micros')"),
    ("'EX', lasts", "'EX', lasts + 600"),
];

/// What lies between a replica and the store.
#[derive(Clone, Copy, PartialEq)]
pub enum Network {
    /// Each way takes this long.
    Delays(f64),
    Cut,
    /// Commands are carried out, but their replies never arrive.
    LosesReplies,
}

impl Network {
    pub const GOOD: Self = Self::Delays(0.001);
}

enum Event {
    Arrives(Vec<u8>),
    Returns(Option<Vec<u8>>),
}

/// A simulated proxy, and its way to the store.
#[derive(Deref)]
pub struct Member {
    #[deref]
    proxy: Proxy,
    pub network: Network,
    calls_seen: usize,
    events: VecDeque<(f64, u32, Event)>,
}

pub struct Sim {
    pub proxies: Vec<Member>,
    pub now: f64,
    pub random: fastrand::Rng,
    /// Calls that reached the store, and the longest of them.
    pub calls: usize,
    pub longest_call: usize,
    config: String,
    store: redis::Connection,
}

impl Sim {
    /// A fleet whose replicas have found each other.
    pub fn new(store: &Store, config: &serde_json::Value, replicas: usize) -> Result<Self> {
        store.run("FLUSHALL")?;
        let mut sim = Self {
            proxies: Vec::new(),
            now: START + 1.0,
            random: fastrand::Rng::with_seed(7),
            calls: 0,
            longest_call: 0,
            config: config.to_string(),
            store: store.connect()?,
        };
        for _ in 0..replicas {
            sim.join()?;
        }
        sim.run(2.0, &[])?;
        Ok(sim)
    }

    pub fn join(&mut self) -> Result<()> {
        let mut proxy = Proxy::default();
        proxy.host.seed.set(self.random.u64(..));
        proxy.host.env.borrow_mut().insert("TIDEGATE_SECRET".into(), SECRET.into());
        // Workers start at odd moments, so that their ticks do not fall together.
        proxy.skip(self.now - START - 0.1);
        for _ in 0..WORKERS {
            proxy.run(0.1 / WORKERS as f64 * self.random.f64());
            proxy.configure_from_text(1, self.config.as_bytes());
        }
        proxy.run_until(self.now);
        let events = VecDeque::new();
        self.proxies.push(Member { proxy, network: Network::GOOD, calls_seen: 0, events });
        Ok(())
    }

    /// Gives one replica a new config, which also replaces its controller.
    pub fn update(&mut self, replica: usize, config: &serde_json::Value) {
        self.proxies[replica].proxy.update(config.clone());
    }

    pub fn set_network(&mut self, network: Network) {
        self.proxies.iter_mut().for_each(|proxy| proxy.network = network);
    }

    pub fn status(&self, replica: usize) -> LimiterStatus {
        self.proxies[replica].status()
    }

    /// Whether the request is admitted. It is answered at once.
    pub fn request(&mut self, replica: usize, client: &str) -> bool {
        self.proxies[replica]
            .admits_on(self.random.usize(..WORKERS), &[(":path", "/"), (ID, client)])
    }

    /// How many of `count` requests at one instant are admitted.
    pub fn burst(&mut self, replica: usize, client: &str, count: usize) -> usize {
        (0..count).filter(|_| self.request(replica, client)).count()
    }

    pub fn run(&mut self, seconds: f64, flows: &[Flow]) -> Result<Vec<Tally>> {
        self.run_with(seconds, flows, |_| {})
    }

    /// Sends each flow's requests evenly, each to a replica drawn by lot. `also` runs at each step.
    pub fn run_with(
        &mut self,
        seconds: f64,
        flows: &[Flow],
        mut also: impl FnMut(&mut Self),
    ) -> Result<Vec<Tally>> {
        let mut tallies = vec![Tally::default(); flows.len()];
        for step in 1..=(seconds / STEP).round() as u32 {
            self.now += STEP;
            self.proxies.iter().for_each(|proxy| proxy.run_until(self.now));
            for (flow, tally) in flows.iter().zip(&mut tallies) {
                for _ in tally.admitted + tally.refused..(flow.rate * STEP * f64::from(step)) as u32
                {
                    let replica = flow.pick(&mut self.random);
                    tally.count(self.request(replica, &flow.client));
                }
            }
            also(self);
            for index in 0..self.proxies.len() {
                self.proxies[index].send_calls(self.now);
                self.deliver(index)?;
            }
        }
        Ok(tallies)
    }

    fn deliver(&mut self, index: usize) -> Result<()> {
        let now = self.now;
        while let Some((_, token, event)) =
            self.proxies[index].events.pop_front_if(|event| event.0 <= now)
        {
            match event {
                Event::Arrives(body) => {
                    let reply = self.execute(&body)?;
                    let proxy = &mut self.proxies[index];
                    if let Network::Delays(delay) = proxy.network {
                        proxy.events.push_front((now + delay, token, Event::Returns(Some(reply))));
                    }
                }
                Event::Returns(reply) => {
                    let (status, body) = (reply.as_ref().map(|_| 200), reply.unwrap_or_default());
                    for root in &self.proxies[index].roots {
                        root.filter.borrow_mut().controller.reply(
                            token,
                            status,
                            &body,
                            seconds(now),
                        );
                    }
                }
            }
        }
        Ok(())
    }

    fn execute(&mut self, mut body: &[u8]) -> Result<Vec<u8>> {
        self.calls += 1;
        self.longest_call = self.longest_call.max(body.len());
        let micros = (self.now * 1e6) as u64;
        redis::cmd("MSET")
            .arg(("seconds", micros / 1_000_000, "micros", micros % 1_000_000))
            .exec(&mut self.store)?;
        let (mut parser, mut replies) = (redis::Parser::new(), Vec::new());
        loop {
            let mut words: Vec<Vec<u8>> =
                redis::from_owned_redis_value(parser.parse_value(&mut body)?)?;
            let Some(script) = words.get_mut(1) else {
                return Ok(replies);
            };
            let text = String::from_utf8(script.clone())?;
            *script =
                SIMULATED_TIME.iter().fold(text, |text, (from, to)| text.replace(from, to)).into();
            let Value::BulkString(reply) =
                self.store.req_command(redis::Cmd::new().arg(words))?.extract_error()?
            else {
                anyhow::bail!("a script returned no string");
            };
            replies.extend([format!("${}\r\n", reply.len()).as_bytes(), &reply, b"\r\n"].concat());
        }
    }
}

impl Member {
    /// Puts the calls made since the last step on the network.
    fn send_calls(&mut self, now: f64) {
        for call in &mut self.proxy.host.calls.borrow_mut()[self.calls_seen..] {
            let (token, body) = (self.calls_seen as u32, std::mem::take(&mut call.body));
            self.calls_seen += 1;
            // A new call means that the last has ended.
            self.events.clear();
            match self.network {
                Network::Delays(delay) => {
                    self.events.push_back((now + delay, token, Event::Arrives(body)))
                }
                Network::LosesReplies => self.events.push_back((now, token, Event::Arrives(body))),
                Network::Cut => {}
            }
            self.events.push_back((now + call.timeout.0, token, Event::Returns(None)));
        }
    }
}
