//! A simulated proxy: filter roots and a service that share one host, each ticking when it asks to.

use crate::config::Config;
use crate::host::Host;
use crate::request::Headers;
use crate::runtime::filter::Filter;
use crate::runtime::limiter::StreamId;
use crate::runtime::limiter::{Action, HeaderList, Reply};
use crate::runtime::service::Service;
use crate::runtime::status::{self, LimiterStatus, UpstreamStatus};
use crate::testing::MemoryHost;
use crate::units::{Seconds, seconds};
use serde_json::{Value, json};
use std::cell::{Cell, RefCell};
use std::rc::Rc;

/// The limiter takes a time of zero for "never".
pub const START: f64 = 1000.0;
/// How long a worker takes to answer its doorbell.
const WAKE_UP: f64 = 0.0002;
pub const ID: &str = "x-client-id";
pub const ANN: Fields = &[(ID, "ann")];
pub const BOB: Fields = &[(ID, "bob")];

pub type Fields<'a> = &'a [(&'a str, &'a str)];

pub fn with_headers<R>(fields: Fields, read: impl FnOnce(Headers) -> R) -> R {
    let pairs: Vec<_> =
        fields.iter().map(|(name, value)| (name.as_bytes(), value.as_bytes())).collect();
    read(Headers(&pairs))
}

/// Keys `config` on [`ID`] and turns adaptation off, unless it says otherwise.
pub fn keyed(mut config: Value) -> Value {
    if config["client"]["key"].is_null() {
        config["client"]["key"] = json!([{"header": ID}]);
    }
    if config["adapt"].is_null() {
        config["adapt"] = json!({"policy": "off"});
    }
    config
}

pub fn header<'a>(reply: &'a Reply, name: &str) -> Option<&'a str> {
    let found = reply.headers.iter().find(|(known, _)| known == name);
    found.map(|(_, value)| &**value)
}

#[track_caller]
pub fn assert_near(actual: f64, expected: f64, tolerance: f64) {
    assert!(
        (actual - expected).abs() <= tolerance,
        "{actual} is not within {tolerance} of {expected}"
    );
}

pub struct Root {
    pub filter: RefCell<Filter>,
    due: Cell<f64>,
}

/// A request that has been decided or queued.
pub struct Sent {
    pub id: StreamId,
    pub action: Action,
    root: Rc<Root>,
}

impl Sent {
    pub fn admitted(&self) -> bool {
        matches!(self.action, Action::Continue(_))
    }
}

/// Dropping a root or the service is what a trap does: it stops without a word.
#[derive(Default)]
pub struct Proxy {
    pub host: Rc<MemoryHost>,
    pub roots: Vec<Rc<Root>>,
    pub service: RefCell<Option<(Service, f64)>>,
    /// Queued requests whose wait is over, and when it ended.
    pub resolved: RefCell<Vec<(StreamId, Action, f64)>>,
    elapsed: Cell<f64>,
    last_stream: Cell<StreamId>,
}

impl Proxy {
    /// `config` is [`keyed`].
    pub fn new(workers: usize, config: Value) -> Self {
        let mut proxy = Self::default();
        proxy.configure(workers, config);
        proxy
    }

    pub fn now(&self) -> f64 {
        START + self.elapsed.get()
    }

    /// [`Self::now`], as the limiter takes it. Tests and simulations count in plain numbers.
    pub fn time(&self) -> Seconds {
        seconds(self.now())
    }

    /// Adds roots, and leaves the others running.
    pub fn configure(&mut self, workers: usize, config: Value) {
        self.configure_from_text(workers, keyed(config).to_string().as_bytes());
    }

    pub fn configure_from_text(&mut self, workers: usize, text: &[u8]) {
        for _ in 0..workers {
            let config = Config::parse(text).unwrap();
            let filter = Filter::new(
                self.host.clone(),
                config.into(),
                &text.to_vec().into(),
                "api",
                self.time(),
            )
            .unwrap();
            self.roots.push(Rc::new(Root {
                due: Cell::new(self.now() + filter.tick_period().0),
                filter: RefCell::new(filter),
            }));
        }
    }

    /// Replaces every root in good order.
    pub fn update(&mut self, config: Value) {
        let old = std::mem::take(&mut self.roots);
        self.configure(old.len(), config);
        for root in old {
            root.filter.borrow_mut().close(self.time());
        }
    }

    pub fn start_service(&self) {
        *self.service.borrow_mut() = Some((Service::new(self.host.clone()), self.now()));
    }

    pub fn set_property(&self, path: &str, value: impl AsRef<[u8]>) {
        let (path, value) = (path.replace('/', "\0"), value.as_ref());
        let mut properties = self.host.properties.borrow_mut();
        properties.insert(path.into(), value.into());
    }

    /// Lets time pass with no ticks.
    pub fn skip(&self, span: f64) {
        self.elapsed.set(self.elapsed.get() + span);
        self.host.wall_clock.set(self.time());
    }

    /// When a root or the service next ticks. Any other call may bring it forward.
    pub fn next_tick(&self) -> f64 {
        for (doorbell, at) in self.host.rung.take() {
            let rung = |root: &&Rc<Root>| root.filter.borrow().limiter.doorbell() == Some(doorbell);
            for root in self.roots.iter().filter(rung) {
                root.due.set(root.due.get().min(at.0 + WAKE_UP));
            }
        }
        let service = self.service.borrow().as_ref().map(|(_, due)| *due);
        let dues = self.roots.iter().map(|root| root.due.get()).chain(service);
        dues.fold(f64::INFINITY, f64::min)
    }

    pub fn run(&self, span: f64) {
        self.run_until(self.now() + span);
    }

    /// Runs every tick that is due by `end`.
    pub fn run_until(&self, end: f64) {
        loop {
            let next = self.next_tick();
            self.skip((next.min(end) - self.now()).max(0.0));
            if next > end {
                return;
            }
            let now = self.now();
            for root in self.roots.iter().filter(|root| root.due.get() <= next) {
                let mut filter = root.filter.borrow_mut();
                for (id, action) in filter.tick(self.time()) {
                    self.resolved.borrow_mut().push((id, action, now));
                }
                root.due.set(now + filter.tick_period().0);
            }
            if let Some((service, due)) = &mut *self.service.borrow_mut()
                && *due <= next
            {
                *due = now + service.tick(self.time()).0;
            }
        }
    }

    /// Sends a request to one worker and leaves it in flight.
    pub fn open_on(&self, worker: usize, fields: Fields) -> Sent {
        with_headers(fields, |headers| self.open_raw(worker, headers))
    }

    pub fn open_raw(&self, worker: usize, headers: Headers) -> Sent {
        self.begin(worker, headers, true)
    }

    /// Sends the headers of a request whose body is still to come.
    pub fn begin_upload(&self, worker: usize, fields: Fields) -> Sent {
        with_headers(fields, |headers| self.begin(worker, headers, false))
    }

    /// Envoy shows the filter a body only once the request has been let go.
    pub fn end_upload(&self, sent: &Sent) {
        sent.root.filter.borrow_mut().limiter.uploaded(sent.id, self.time());
    }

    fn begin(&self, worker: usize, headers: Headers, complete: bool) -> Sent {
        let (root, now) = (self.roots[worker].clone(), self.now());
        let id = self.last_stream.get() + 1;
        self.last_stream.set(id);
        let mut filter = root.filter.borrow_mut();
        let action = filter.request(id, headers, complete, self.time());
        root.due.set(root.due.get().min(now + filter.tick_period().0));
        drop(filter);
        Sent { id, action, root }
    }

    /// The workers take turns.
    pub fn open(&self, fields: Fields) -> Sent {
        self.open_on(self.last_stream.get() as usize % self.roots.len(), fields)
    }

    /// Starts the upstream's response, and returns the headers added to it.
    pub fn respond(&self, sent: &Sent, fields: Fields) -> HeaderList {
        let defaults = [(":status", "200"), ("x-envoy-upstream-service-time", "1")];
        with_headers(&[fields, &defaults].concat(), |headers| {
            let limiter = &mut sent.root.filter.borrow_mut().limiter;
            limiter.response(sent.id, headers, false, self.time())
        })
    }

    pub fn upload(&self, sent: &Sent, chunk: &[u8]) {
        sent.root.filter.borrow_mut().limiter.upload(sent.id, chunk);
    }

    /// A chunk of the response's body.
    pub fn body(&self, sent: &Sent, chunk: &[u8]) {
        let limiter = &mut sent.root.filter.borrow_mut().limiter;
        let wanted = &chunk[chunk.len() - limiter.wanted(sent.id, chunk.len())..];
        limiter.body(sent.id, wanted, chunk.len());
    }

    pub fn trailers(&self, sent: &Sent, fields: Fields) {
        with_headers(fields, |headers| {
            sent.root.filter.borrow_mut().limiter.trailers(sent.id, headers, self.time());
        });
    }

    /// Responds, and ends the request.
    pub fn answer(&self, sent: &Sent, fields: Fields) -> HeaderList {
        let added = self.respond(sent, fields);
        self.trailers(sent, &[]);
        self.hang_up(sent);
        added
    }

    pub fn hang_up(&self, sent: &Sent) {
        let limiter = &mut sent.root.filter.borrow_mut().limiter;
        limiter.end(sent.id, self.time());
    }

    pub fn admits_on(&self, worker: usize, fields: Fields) -> bool {
        self.complete(self.open_on(worker, fields))
    }

    pub fn admits(&self, fields: Fields) -> bool {
        self.complete(self.open(fields))
    }

    fn complete(&self, sent: Sent) -> bool {
        self.answer(&sent, &[]);
        sent.admitted()
    }

    /// How many of `count` requests at one instant are admitted.
    pub fn burst(&self, count: usize, fields: Fields) -> usize {
        (0..count).filter(|_| self.admits(fields)).count()
    }

    #[track_caller]
    pub fn rejection(&self, fields: Fields) -> Reply {
        match self.open(fields).action {
            Action::Reject(reply) => reply,
            other => panic!("expected a rejection, got {other:?}"),
        }
    }

    pub fn limiters(&self) -> Vec<LimiterStatus> {
        status::collect(&(self.host.clone() as Rc<dyn Host>), true, self.time()).limiters
    }

    pub fn status(&self) -> LimiterStatus {
        self.limiters().remove(0)
    }

    pub fn upstream(&self) -> UpstreamStatus {
        self.status().upstreams.remove(0)
    }

    pub fn faults(&self, name: &str) -> u64 {
        self.host.sum(&format!(".fault.{name}."))
    }
}
