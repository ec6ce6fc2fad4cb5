//! Which of a limiter's configs is in force. After an update the old config's roots live on while
//! their listener drains, and Envoy does not tell a root which listener is current. The roots work
//! it out from when each config was loaded, and from Envoy's connection ids, which only rise.

use super::EXPIRY;
use crate::units::Seconds;
use bytemuck::{Pod, Zeroable};

/// A config, and the evidence that it is the current one.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Candidate {
    /// The fingerprint of its published text. Zero if no config is in force.
    pub id: u64,
    pub loaded: Seconds,
    pub renewed: Seconds,
    /// Zero if it has served no request.
    pub last_request: Seconds,
    pub newest_connection: u64,
    pub newest_connection_at: Seconds,
    /// A connection id from just after it came into force.
    pub early_connection: u64,
}

impl Candidate {
    fn is_serving(&self, now: Seconds) -> bool {
        self.last_request > Seconds::ZERO && now - self.last_request < EXPIRY
    }

    /// A newer config wins, unless its listener is still warming while the old one serves.
    pub fn replaces(&self, incumbent: &Self, now: Seconds) -> bool {
        let vacant = incumbent.id == 0 || now - incumbent.renewed > EXPIRY;
        let warming = !self.is_serving(now) && incumbent.is_serving(now);
        vacant || self.loaded > incumbent.loaded && !warming
    }

    /// On a rollback Envoy reuses the old roots without configuring them again. The only sign is
    /// that new connections come to them, and no longer to the incumbent.
    pub fn is_rolled_back_to(&self, incumbent: &Self, now: Seconds) -> bool {
        self.is_serving(now)
            && self.newest_connection > incumbent.newest_connection
            && now - incumbent.newest_connection_at.max(incumbent.loaded) > EXPIRY
    }

    /// A draining listener has only connections from before its successor. Newer ones mean a
    /// rollback, which is soon settled, or a second config under the same name.
    pub fn competes_with(&self, incumbent: &Self, now: Seconds) -> bool {
        self.is_serving(now)
            && incumbent.is_serving(now)
            && (1..self.newest_connection).contains(&incumbent.early_connection)
    }

    /// Adds what one root with this config has seen.
    pub fn renew(&mut self, root: &Self, now: Seconds) {
        if root.newest_connection > self.newest_connection {
            (self.newest_connection, self.newest_connection_at) = (root.newest_connection, now);
        }
        if self.early_connection == 0 || now - self.loaded < EXPIRY {
            self.early_connection = self.newest_connection;
        }
        self.loaded = self.loaded.max(root.loaded);
        self.last_request = self.last_request.max(root.last_request);
        self.renewed = now;
    }
}
