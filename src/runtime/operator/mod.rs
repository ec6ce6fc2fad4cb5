//! An operator's commands. The status listener checks one and leaves it on the limiter's desk, a
//! filter carries it out on its next tick, and the caller asks again until the answer is there.

mod clerk;
mod protocol;

pub(super) use clerk::Clerk;
pub use protocol::*;

use super::filter;
use crate::admit::orders::{Desk, Job, Order, Subject};
use crate::host::Host;
use crate::request::digest::{Digest, fingerprint};
use crate::store::{Key, Kind, Store};
use crate::units::{Seconds, seconds};
use bytemuck::Zeroable;
use std::rc::Rc;
use subtle::ConstantTimeEq;

const ANSWER: Kind = Kind::new("answer");
/// Commands under way at once. Any more wait their turn.
const TRAYS: u32 = 32;

/// The kinds of job that are no order.
const SOURCES: u32 = 0;
const SHOW: u32 = u32::MAX;
const NEIGHBOURS: u32 = u32::MAX - 1;

/// An HTTP status and its body.
type Response = (u16, Vec<u8>);

fn tray(store: &Store, job: &Job) -> Key {
    store.key(&ANSWER, &job.tray.to_le_bytes())
}

fn json(answer: &Answer) -> Vec<u8> {
    serde_json::to_vec(answer).unwrap_or_default()
}

fn refuse(status: u16, why: &str) -> Response {
    (status, json(&Answer { error: Some(why.into()), ..Answer::default() }))
}

/// Answers the command `text`, sent with this `authorization` header.
pub fn respond(host: &Rc<dyn Host>, text: &[u8], authorization: &[u8], now: Seconds) -> Response {
    let token = host.env(TOKEN_VARIABLE).unwrap_or_default();
    let token = token.trim_ascii();
    let given = authorization.strip_prefix(b"Bearer ").unwrap_or_default();
    if !token.is_empty() && !bool::from(token.ct_eq(given)) {
        return refuse(401, "TIDEGATE_ADMIN_TOKEN is missing, or is not the proxy's");
    }
    if text.len() > MAX_COMMAND_BYTES {
        return refuse(431, "the command is over the size limit of 2 KiB");
    }
    let Ok(command) = serde_json::from_slice::<Command>(text) else {
        return refuse(400, "the command is not understood");
    };
    let kind = match command.action.as_str() {
        "sources" => SOURCES,
        "show" => SHOW,
        "neighbours" => NEIGHBOURS,
        _ if token.is_empty() => {
            return refuse(403, "the listener is read-only: its VM has no TIDEGATE_ADMIN_TOKEN");
        }
        "digest_key" => {
            let digest_key = Some(filter::secret_of_vm(host).key());
            return (200, json(&Answer { digest_key, ..Answer::default() }));
        }
        "block" => Order::BLOCK,
        "grant" => Order::GRANT,
        "reset" => Order::RESET,
        "ceiling" => Order::CEILING,
        _ => return refuse(400, "the action is not known"),
    };
    if !super::registry::names(host).contains(&command.limiter) {
        return refuse(404, "the proxy has no such limiter");
    }
    match order(&command, kind, now) {
        Ok(order) => submit(&Store::new(host.clone(), &command.limiter), order, now),
        Err(why) => refuse(400, why),
    }
}

fn order(command: &Command, kind: u32, now: Seconds) -> Result<Order, &'static str> {
    let Command { id, digest, amount, lasts, .. } = *command;
    if !(0.0..=LONGEST.0).contains(&lasts) {
        return Err("an order can last up to 31 days");
    }
    if kind == Order::GRANT && !((1.0..=1e12).contains(&amount) && lasts >= 1.0) {
        return Err("a grant is of 1 to 1e12 tokens, for a second or more");
    }
    if kind == Order::CEILING && lasts > 0.0 && !(0.01..=1e9).contains(&amount) {
        return Err("a cap is from 0.01 to 1e9 a second");
    }
    let client = Digest(digest).client(fingerprint(&command.source));
    let mut order = Order::zeroed();
    order.subject =
        Subject { client: if kind == Order::CEILING { 0 } else { client }, scope: 0, kind };
    (order.id, order.digest, order.amount, order.delivery) = (id, digest, amount, Order::NEW);
    (order.made, order.until) = (now, now + seconds(lasts));
    order.set_label(&command.source, &command.limit);
    Ok(order)
}

/// Leaves the job on the desk unless it is there, and collects its answer if there is one.
fn submit(store: &Store, order: Order, now: Seconds) -> Response {
    let mut answer = None;
    Desk::update(store, now, &mut |desk| {
        let known = desk.jobs.iter().find(|job| job.order.id == order.id);
        answer = known.and_then(|job| {
            Some(store.read_bytes(&tray(store, job)).strip_prefix(&order.id.to_le_bytes())?.into())
        });
        if answer.is_some() {
            desk.jobs.retain(|job| job.order.id != order.id);
        } else if known.is_none() {
            let free = (0..TRAYS).find(|tray| desk.jobs.iter().all(|job| job.tray != *tray));
            desk.jobs.extend(free.map(|tray| Job { order, tray, taken: 0 }));
        }
    });
    answer.map_or((202, Vec::new()), |answer| (200, answer))
}
