//! One worker's filter. The worker and the clock take turns at it, under a lock.

use crate::abi::{Confined, Request};
use crate::clock::{self, Alarm};
use crate::envoy::Scheduler;
use crate::guard;
use crate::host::Process;
use crate::plugin::Accepted;
use foldhash::HashMap;
use parking_lot::Mutex;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use tidegate::config::ConfigError;
use tidegate::runtime::filter::Filter;
use tidegate::runtime::limiter::{Action, Ruling, StreamId};
use tidegate::runtime::refused_config::RefusedConfig;
use tidegate::runtime::tick;
use tidegate::units::Seconds;

static LAST_ALARM: AtomicU32 = AtomicU32::new(clock::MAIN_THREAD);

pub struct Root {
    limiter: String,
    alarm: Alarm,
    last_stream: AtomicU32,
    running: Mutex<Confined<Running>>,
}

pub struct Running {
    host: Rc<Process>,
    /// `None` once it is closed, or if there is only a refused config to report.
    filter: Option<Filter>,
    refused: Option<RefusedConfig>,
    period: Seconds,
    waiting: HashMap<StreamId, Waiter>,
}

struct Waiter {
    scheduler: Scheduler,
    /// What its worker is to do with it, once that is decided.
    action: Option<Action>,
}

impl Root {
    pub fn of_filter(accepted: &Accepted) -> Result<Arc<Self>, ConfigError> {
        let (alarm, host) = Self::new_host();
        let Accepted { config, text, plugin_name, limiter, loaded } = accepted;
        // A worker's root is made at its first request, but its config is no newer for that.
        let mut filter = Filter::new(host.clone(), config.clone(), text, plugin_name, *loaded)?;
        filter.controller.abstain();
        Ok(Self::start(limiter, alarm, Running::new(host, Some(filter), None)))
    }

    /// Ticks at once, to catch up with what has happened since the config was loaded.
    pub fn of_worker(accepted: &Accepted) -> Option<Arc<Self>> {
        Self::of_filter(accepted).ok().inspect(|root| root.tick())
    }

    /// A root that only reports a refused config, if `tolerate` does.
    pub fn of_refusal(
        tolerate: impl FnOnce(Rc<Process>) -> Option<RefusedConfig>,
    ) -> Option<Arc<Self>> {
        let (alarm, host) = Self::new_host();
        let refused = tolerate(host.clone())?;
        Some(Self::start(guard::NO_ONE_LIMITER, alarm, Running::new(host, None, Some(refused))))
    }

    fn new_host() -> (Alarm, Rc<Process>) {
        let alarm = LAST_ALARM.fetch_add(1, Relaxed) + 1;
        (alarm, Process::new(alarm))
    }

    fn start(limiter: &str, alarm: Alarm, running: Running) -> Arc<Self> {
        let (period, running) = (running.period, Mutex::new(Confined(running)));
        let root =
            Arc::new(Self { limiter: limiter.into(), alarm, last_stream: 0.into(), running });
        clock::add(alarm, &root);
        clock::set(alarm, period);
        root
    }

    pub fn next_stream(&self) -> StreamId {
        self.last_stream.fetch_add(1, Relaxed)
    }

    /// `None` if `work` panicked. It must hand out nothing that holds an `Rc`.
    pub fn with_filter<R: Send>(
        &self,
        request: Option<Request>,
        work: impl FnOnce(&mut Filter) -> R,
    ) -> Option<R> {
        self.running.lock().0.run(&self.limiter, request, work)
    }

    /// Decides on a request, and arranges for its worker to hear if it has to wait.
    pub fn admit(
        &self,
        id: StreamId,
        request: Request,
        decide: impl FnOnce(&mut Filter) -> Action,
    ) -> Action {
        let running = &mut self.running.lock().0;
        let decide = |filter: &mut Filter| (decide(filter), filter.tick_period());
        let Some((action, period)) = running.run(&self.limiter, Some(request), decide) else {
            return Action::Continue(Ruling::PLAIN);
        };
        if action == Action::Pause {
            running.waiting.insert(id, Waiter { scheduler: request.scheduler(), action: None });
        }
        if period < running.period {
            running.period = period;
            clock::set(self.alarm, period);
        }
        action
    }

    /// Takes the request off the list of those that wait, with what was decided for it.
    pub fn stop_waiting(&self, id: StreamId) -> Option<Action> {
        self.running.lock().0.waiting.remove(&id)?.action
    }

    pub fn tick(&self) {
        let running = &mut self.running.lock().0;
        if let Some(refused) = &mut running.refused {
            guard::run(&self.limiter, || refused.tick(clock::now()));
        }
        let tick = |filter: &mut Filter| (filter.tick(clock::now()), filter.tick_period());
        let (resolved, period) = running
            .run(&self.limiter, None, tick)
            .unwrap_or_else(|| (running.let_all_pass(&self.limiter), tick::IDLE));
        for (id, action) in resolved {
            // Under the lock, so that Envoy cannot be done with the request during the commit.
            if let Some(waiter) = running.waiting.get_mut(&id) {
                waiter.action = Some(action);
                waiter.scheduler.commit();
            }
        }
        running.period = period;
        clock::set(self.alarm, period);
    }

    pub fn close(&self) {
        clock::remove(self.alarm);
        let running = &mut self.running.lock().0;
        running.run(&self.limiter, None, |filter| filter.close(clock::now()));
        (running.filter, running.refused) = (None, None);
    }
}

impl Running {
    fn new(host: Rc<Process>, filter: Option<Filter>, refused: Option<RefusedConfig>) -> Self {
        Self { host, filter, refused, period: tick::CONTROLLING, waiting: HashMap::default() }
    }

    fn run<R>(
        &mut self,
        limiter: &str,
        request: Option<Request>,
        work: impl FnOnce(&mut Filter) -> R,
    ) -> Option<R> {
        let filter = self.filter.as_mut()?;
        self.host.request.set(request);
        let result = guard::run(limiter, || work(filter));
        self.host.request.set(None);
        result
    }

    /// After a panic in a tick, nothing else would end the waits.
    fn let_all_pass(&mut self, limiter: &str) -> Vec<(StreamId, Action)> {
        let undecided = self.waiting.iter().filter(|(_, waiter)| waiter.action.is_none());
        let passed =
            Vec::from_iter(undecided.map(|(id, _)| (*id, Action::Continue(Ruling::PLAIN))));
        for (id, _) in &passed {
            self.run(limiter, None, |filter| filter.limiter.end(*id, clock::now()));
        }
        passed
    }
}
