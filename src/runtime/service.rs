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
    controllers: Vec<(String, Controller)>,
    registry_read: Seconds,
}

impl Service {
    pub fn new(host: Rc<dyn Host>) -> Self {
        Self { host, controllers: Vec::new(), registry_read: -Seconds::INFINITY }
    }

    /// Returns the time until the next tick is wanted.
    pub fn tick(&mut self, now: Seconds) -> Seconds {
        if now - self.registry_read >= HEARTBEAT {
            self.registry_read = now;
            registry::sweep(&self.host, now);
            self.follow_registry();
        }
        let mut busy = false;
        for (_, controller) in &mut self.controllers {
            busy |= controller.tick(now);
        }
        if busy { tick::BUSY } else { tick::CONTROLLING }
    }

    /// Keeps one controller for each limiter that is listed, or that it leads while the list is lost.
    fn follow_registry(&mut self) {
        let mut known: HashMap<_, _> = self.controllers.drain(..).collect();
        for name in registry::names(&self.host) {
            let new = || Controller::of_service(&Store::new(self.host.clone(), &name));
            let controller = known.remove(&name).unwrap_or_else(new);
            self.controllers.push((name, controller));
        }
        self.controllers.extend(known.into_iter().filter(|(_, it)| it.holds_lease()));
    }

    /// Hands the reply to a call to the controller that made it.
    pub fn reply(&mut self, token: u32, status: Option<u16>, body: &[u8], now: Seconds) {
        self.controllers
            .iter_mut()
            .any(|(_, controller)| controller.reply(token, status, body, now));
    }
}
