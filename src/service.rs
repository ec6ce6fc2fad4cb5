//! The controller service: it runs the controller of every limiter in the proxy.

use crate::control::Controller;
use crate::control::board::{HEARTBEAT, LIMITERS};
use crate::host::{Host, Seconds};
use crate::shared::Shared;
use crate::tick;
use std::rc::Rc;

pub struct Service {
    shared: Shared,
    controllers: Vec<(String, Controller)>,
    listed: Seconds,
}

impl Service {
    pub fn new(host: Rc<dyn Host>) -> Self {
        Self {
            shared: Shared::process_wide(host),
            controllers: Vec::new(),
            listed: Seconds::NEG_INFINITY,
        }
    }

    /// Returns the time until the next tick is wanted.
    pub fn tick(&mut self, now: Seconds) -> Seconds {
        if now - self.listed >= HEARTBEAT {
            self.listed = now;
            for name in self.shared.names(LIMITERS) {
                if self.controllers.iter().all(|(known, _)| *known != name) {
                    let controller =
                        Controller::new(&Shared::new(self.shared.host.clone(), &name), None);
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
