//! The controller service: it runs the controller of every limiter in the proxy.

use crate::host::{Host, Seconds};
use crate::runtime::controller::Controller;
use crate::runtime::election::{HEARTBEAT, LIMITERS};
use crate::runtime::tick;
use crate::store::Store;
use std::rc::Rc;

pub struct Service {
    store: Store,
    controllers: Vec<(String, Controller)>,
    listed: Seconds,
}

impl Service {
    pub fn new(host: Rc<dyn Host>) -> Self {
        Self {
            store: Store::process_wide(host),
            controllers: Vec::new(),
            listed: Seconds::NEG_INFINITY,
        }
    }

    /// Returns the time until the next tick is wanted.
    pub fn tick(&mut self, now: Seconds) -> Seconds {
        if now - self.listed >= HEARTBEAT {
            self.listed = now;
            for name in self.store.names(&LIMITERS) {
                if self.controllers.iter().all(|(known, _)| *known != name) {
                    let controller =
                        Controller::new(&Store::new(self.store.host.clone(), &name), None);
                    self.controllers.push((name, controller));
                }
            }
        }
        let busy = self
            .controllers
            .iter_mut()
            .fold(false, |busy, (_, controller)| controller.tick(now) | busy);
        if busy { tick::BUSY } else { tick::CONTROLLING }
    }

    pub fn reply(&mut self, token: u32, status: Option<u16>, body: &[u8], now: Seconds) {
        self.controllers
            .iter_mut()
            .any(|(_, controller)| controller.reply(token, status, body, now));
    }
}
