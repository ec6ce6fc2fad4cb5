//! The controller service: it stands for leader of every limiter in the proxy.

use super::controller::Controller;
use super::election::HEARTBEAT;
use super::{registry, tick};
use crate::host::Host;
use crate::store::Store;
use crate::units::Seconds;
use hashbrown::HashMap;
use std::rc::Rc;

pub struct Service {
    host: Rc<dyn Host>,
    led: Vec<Led>,
    registry_read: Seconds,
}

/// One limiter that the service leads, or stands for.
struct Led {
    name: String,
    controller: Controller,
    /// An idle controller is ticked just often enough to keep its lease, unless a filter calls.
    rests_until: Seconds,
}

impl Service {
    pub fn new(host: Rc<dyn Host>) -> Self {
        Self { host, led: Vec::new(), registry_read: -Seconds::INFINITY }
    }

    /// Returns the time until the next tick is wanted.
    pub fn tick(&mut self, now: Seconds) -> Seconds {
        if now - self.registry_read >= HEARTBEAT {
            self.registry_read = now;
            registry::sweep(&self.host, now);
            self.follow_registry();
        }
        let (calling, mut any_busy) = (registry::take_calls(&self.host), false);
        for Led { name, controller, rests_until } in &mut self.led {
            if now >= *rests_until || calling.contains(name) {
                let busy = controller.tick(now);
                let rests = !busy && controller.only_waits();
                *rests_until = if rests { now + tick::IDLE - tick::CONTROLLING } else { now };
                any_busy |= busy;
            }
        }
        if any_busy { tick::BUSY } else { tick::CONTROLLING }
    }

    /// Keeps one controller for each limiter that is listed, or that it leads while the list is lost.
    fn follow_registry(&mut self) {
        let names = registry::names(&self.host);
        if names.iter().eq(self.led.iter().map(|it| &it.name)) {
            return;
        }
        let mut known: HashMap<_, _> = self.led.drain(..).map(|it| (it.name.clone(), it)).collect();
        for name in names {
            self.led.push(known.remove(&name).unwrap_or_else(|| {
                let controller = Controller::of_service(&Store::new(self.host.clone(), &name));
                Led { name, controller, rests_until: Seconds::ZERO }
            }));
        }
        self.led.extend(known.into_values().filter(|it| it.controller.holds_lease()));
    }

    /// Hands the reply to a call to the controller that made it.
    pub fn reply(&mut self, token: u32, status: Option<u16>, body: &[u8], now: Seconds) {
        self.led.iter_mut().any(|it| it.controller.reply(token, status, body, now));
    }
}
