//! What only Envoy's own threads may do: run the controllers, which make calls, and publish metrics.
//!
//! Both go through a filter config, and outlive any one of them.

use crate::abi::{Bytes, Confined, Header, Port};
use crate::clock::{self, MAIN_THREAD};
use crate::envoy::Scheduler;
use crate::guard;
use crate::host::Process;
use crate::metrics::{self, Outlet};
use parking_lot::Mutex;
use std::rc::Rc;
use std::sync::{Arc, LazyLock};
use tidegate::request::Headers;
use tidegate::runtime::service::Service;
use tidegate::runtime::tick;

pub struct Controllers {
    host: Rc<Process>,
    service: Service,
    /// The tokens of calls that Envoy cancelled with their config.
    cancelled: Vec<u32>,
    /// One for each config, oldest first, except that the one in use leads.
    outlets: Vec<Outlet>,
}

static CONTROLLERS: LazyLock<Mutex<Confined<Controllers>>> = LazyLock::new(|| {
    let host = Process::new(MAIN_THREAD);
    let service = Service::new(host.clone());
    Mutex::new(Confined(Controllers { host, service, cancelled: Vec::new(), outlets: Vec::new() }))
});

/// Oldest first. They have a lock of their own, so that the clock never waits for a controller.
static SCHEDULERS: Mutex<Vec<(Port, Arc<Scheduler>)>> = Mutex::new(Vec::new());

pub fn attach(port: Port) {
    CONTROLLERS.lock().0.outlets.push(Outlet::new(port));
    SCHEDULERS.lock().push((port, Arc::new(port.scheduler())));
    clock::set(MAIN_THREAD, tick::BUSY);
}

pub fn detach(port: Port) {
    SCHEDULERS.lock().retain(|(own, _)| *own != port);
    let Controllers { host, cancelled, outlets, .. } = &mut CONTROLLERS.lock().0;
    let mut calls = host.calls.borrow_mut();
    cancelled.extend(calls.extract_if(.., |call| call.1 == port).map(|call| call.0));
    if outlets.first().is_none_or(|outlet| outlet.port != port) {
        return outlets.retain(|outlet| outlet.port != port);
    }
    // Envoy drops a metric with the last config that has used it. The newest should last longest.
    outlets.swap_remove(0);
    let heir = outlets.first().filter(|_| !clock::is_this_thread());
    metrics::list_all(heir.is_none());
    heir.into_iter().for_each(Outlet::publish);
}

/// For the clock. Envoy holds the config during a commit, and would destroy it on this thread if
/// its listener went just then: so this takes the newest, and holds no lock.
pub fn wake() {
    let newest = SCHEDULERS.lock().last().map(|(_, scheduler)| scheduler.clone());
    if let Some(scheduler) = newest {
        // In case the config is gone before the main thread gets to it.
        clock::set(MAIN_THREAD, tick::IDLE);
        scheduler.commit();
    }
}

pub fn tick(port: Port) {
    let controllers = &mut CONTROLLERS.lock().0;
    let cancelled = std::mem::take(&mut controllers.cancelled);
    let period = controllers.run(port, |service| {
        cancelled.iter().for_each(|token| service.reply(*token, None, &[], clock::now()));
        service.tick(clock::now())
    });
    clock::set(MAIN_THREAD, period.unwrap_or(tick::IDLE));
    controllers.outlets.first().into_iter().for_each(Outlet::publish);
}

/// There are no headers if the call got no response.
pub fn reply(port: Port, id: u64, headers: &[Header], chunks: &[Bytes]) {
    let controllers = &mut CONTROLLERS.lock().0;
    let is_this = |call: &mut (u32, Port, u64)| (call.1, call.2) == (port, id);
    let Some((token, ..)) = controllers.host.calls.borrow_mut().extract_if(.., is_this).next()
    else {
        return;
    };
    let headers = Vec::from_iter(headers.iter().map(|it| (it.0.get(), it.1.get())));
    let status = Headers(&headers).number(":status").map(|status| status as u16);
    let body = Vec::from_iter(chunks.iter().map(Bytes::get)).concat();
    controllers.run(port, |service| service.reply(token, status, &body, clock::now()));
}

impl Controllers {
    fn run<R>(&mut self, port: Port, work: impl FnOnce(&mut Service) -> R) -> Option<R> {
        self.host.port.set(Some(port));
        let result = guard::run(guard::NO_ONE_LIMITER, || work(&mut self.service));
        self.host.port.set(None);
        if result.is_none() {
            // The new controllers take over from the checkpoints, as any new leader does.
            self.service = Service::new(self.host.clone());
        }
        result
    }
}
