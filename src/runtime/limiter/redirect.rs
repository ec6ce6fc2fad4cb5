//! An internal redirect is two requests to a filter, and one to its client.
//!
//! Envoy ends the first leg and begins the second in one go, on one worker.

use super::bills::Bills;
use super::{Limiter, Stage, StreamId};
use crate::admit::decision::Owner;
use crate::admit::terms::{Account, Treatment};
use crate::measure::outcome::{self, Outcome};
use crate::request::Headers;
use crate::request::digest::ClientId;
use crate::units::{Seconds, seconds};

/// The native build ticks on another thread, which can come between two legs.
const LONGEST_GAP: Seconds = seconds(0.25);

/// A leg that has ended, and whose successor has yet to begin.
pub struct Leg {
    /// Any bill of its is still open.
    id: StreamId,
    ended: Seconds,
    paid: Vec<(Owner, ClientId)>,
}

impl Leg {
    /// Excuses the next leg from the limits that this one paid, and leaves it the bill to settle.
    pub fn pass_on(self, next: StreamId, treatment: &mut Treatment, bills: &mut Bills) {
        self.excuse(treatment);
        if let Some(mut bill) = bills.remove(&self.id) {
            bill.evidence.forget_request();
            bills.insert(next, bill);
        }
    }

    fn excuse(&self, treatment: &mut Treatment) {
        let has_paid = |it: &&mut Account| self.paid.contains(&(it.owner, it.client));
        treatment.others.iter_mut().filter(has_paid).for_each(Account::excuse);
        treatment.trials.iter_mut().for_each(|trial| self.excuse(trial));
    }
}

impl Limiter {
    /// If the request has ended in a redirect, keeps it for the next leg, and says so.
    pub(super) fn keep_leg(&mut self, id: StreamId, now: Seconds) -> bool {
        // The native build hears of a request's end twice.
        if self.last_leg.as_ref().is_some_and(|leg| leg.id == id) {
            return true;
        }
        self.drop_leg(Seconds::INFINITY, now);
        let Some(stream) = self.streams.get_mut(&id).filter(|it| it.stage == Stage::Sent) else {
            return false;
        };
        // Only a request that Envoy redirected has been served with no response.
        if outcome::of_no_response(&*self.store.host) != Outcome::Served {
            return false;
        }
        let mut paid = Vec::new();
        for charge in stream.charges() {
            charge.accounts().for_each(|account| paid.push((account.owner, account.client)));
        }
        self.last_leg = Some(Leg { id, ended: now, paid });
        true
    }

    /// Settles a leg whose successor was exempt, or never reached the filter.
    pub(super) fn sweep_leg(&mut self, now: Seconds) {
        self.drop_leg(now - LONGEST_GAP, now);
    }

    fn drop_leg(&mut self, ended_before: Seconds, now: Seconds) {
        if let Some(leg) = self.last_leg.take_if(|leg| leg.ended < ended_before) {
            self.bill_end(leg.id, Headers(&[]), Outcome::Served, now);
        }
    }
}
