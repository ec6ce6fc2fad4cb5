//! The list of the proxy's limiters, and the freeing of what removed ones leave behind.

use super::election::{Election, PublicConfig};
use super::gate_list;
use crate::admit::quota::Table;
use crate::host::Host;
use crate::store::{Kind, Record, Store};
use crate::units::{Seconds, seconds};
use std::rc::Rc;

const LIMITERS: Kind = Kind::new("limiters");
pub const MAX_LIMITERS: usize = 1_000;

/// The limiters that have news for the service, which so need not look at each on every tick.
const CALLING: Kind = Kind::new("calling");

/// When some root last looked for removed limiters.
const SWEPT: Kind = Kind::new("swept");
const SWEEP_EVERY: Seconds = seconds(4.0);
/// Freeing a client table holds up its thread for some milliseconds.
const FREED_PER_SWEEP: usize = 4;
/// A limiter that is put back within this time finds its clients' quotas as it left them,
/// unless the list has filled up.
pub const KEPT_FOR: Seconds = seconds(3600.0);
/// Its gates go sooner, since their gauges would keep alerts firing.
const GATES_KEPT_FOR: Seconds = seconds(60.0);

/// The limiters' names, oldest first. Some may have been removed.
pub fn names(host: &Rc<dyn Host>) -> Vec<String> {
    Store::process_wide(host.clone()).names(&LIMITERS)
}

pub fn register(limiter: &Store, now: Seconds) {
    sweep(&limiter.host, now);
    let registry = Store::process_wide(limiter.host.clone());
    registry.add_name(&LIMITERS, &limiter.telemetry.name, MAX_LIMITERS);
}

pub fn call_for_service(limiter: &Store) {
    Store::process_wide(limiter.host.clone()).add_name(
        &CALLING,
        &limiter.telemetry.name,
        MAX_LIMITERS,
    );
}

pub fn take_calls(host: &Rc<dyn Host>) -> Vec<String> {
    let registry = Store::process_wide(host.clone());
    let names = registry.names(&CALLING);
    names.iter().for_each(|name| registry.remove_name(&CALLING, name));
    names
}

/// Frees limiters that were removed long ago, unless another root has just done so.
pub fn sweep(host: &Rc<dyn Host>, now: Seconds) {
    let registry = Store::process_wide(host.clone());
    let our_turn = registry.update(&registry.key(&SWEPT, b""), |swept: &mut Record<Seconds>| {
        let due = now - swept.head >= SWEEP_EVERY;
        swept.head = if due { now } else { swept.head };
        due
    });
    if our_turn != Some(true) {
        return;
    }
    let names = registry.names(&LIMITERS);
    let kept_for = if names.len() < MAX_LIMITERS { KEPT_FOR } else { Seconds::ZERO };
    let mut freed = 0;
    for limiter in names.iter().map(|name| Store::new(host.clone(), name)) {
        let election = Election::read(&limiter);
        // A corrupt record reads as zeroes, which say nothing of the limiter's filters.
        let removed_for =
            election.removed_for(now).filter(|_| election.config.renewed > Seconds::ZERO);
        if removed_for > Some(GATES_KEPT_FOR.min(kept_for)) {
            gate_list::release(&limiter, &gate_list::read(&limiter));
        }
        if removed_for <= Some(kept_for) || freed == FREED_PER_SWEEP {
            continue;
        }
        freed += 1;
        Table::erase(&limiter);
        crate::admit::orders::erase(&limiter);
        crate::measure::heavy::erase(&limiter);
        crate::fleet::erase(&limiter);
        PublicConfig::write_text(&limiter, b"");
        registry.remove_name(&LIMITERS, &limiter.telemetry.name);
    }
}
