//! A filter's part: it carries out one command, with the config at hand.

use super::{Answer, ClientReport, LimitReport, NEIGHBOURS, PROBE, SHOW, SOURCES, json, tray};
use crate::admit::orders::{self, Desk, Job, MAX_ORDERS, Order, Orders, Subject};
use crate::admit::quota::{Client, Table};
use crate::admit::terms::{Account, Classifier, Standing};
use crate::config::KeySource;
use crate::fleet::Reporter;
use crate::request::digest::{Digest, Secret, fingerprint};
use crate::store::Store;
use crate::telemetry::printable;
use crate::units::{Seconds, Tokens, seconds};

/// A replica that is cut off from Redis for longer than this misses a reset.
const RESET_KEPT_FOR: Seconds = seconds(3600.0);

pub struct Clerk<'a> {
    pub store: &'a Store,
    pub classifier: &'a Classifier,
    pub secret: Secret,
    pub table: &'a mut Table,
    pub fleet: Option<&'a mut Reporter>,
    pub orders: &'a Orders,
    pub now: Seconds,
}

impl Clerk<'_> {
    /// Carries out the jobs that no other filter has taken.
    pub fn serve(&mut self) {
        let mut taken = Vec::<Job>::new();
        let stored = Desk::update(self.store, self.now, &mut |desk| {
            taken.clear();
            for job in desk.jobs.iter_mut().filter(|job| job.taken == 0) {
                job.taken = 1;
                taken.push(*job);
            }
        });
        for job in taken.iter().filter(|_| stored) {
            let mut answer = Answer::default();
            answer.error = self.carry_out(job.order, &mut answer).err();
            let bytes = [job.order.id.to_le_bytes().as_slice(), &json(&answer)].concat();
            self.store.write_bytes(&tray(self.store, job), &bytes);
        }
    }

    fn carry_out(&mut self, order: Order, answer: &mut Answer) -> Result<(), String> {
        let (classifier, Subject { client, kind, .. }) = (self.classifier, order.subject);
        let lasts = (order.until - order.made).0.round() as u64;
        if kind == Order::CEILING {
            let what = match lasts {
                0 => "lifted the cap on the ceiling".into(),
                _ => format!("capped the ceiling at {}/s for {lasts}s", order.amount),
            };
            return self.enter(&[order], &what);
        }
        if kind == NEIGHBOURS {
            answer.neighbours = self.table.clients_in(order.digest);
            return Ok(());
        }
        for source in classifier.config.key_sources() {
            answer.sources.push([source.label(), spelling(source)]);
        }
        answer.probe = self.secret.digest(PROBE).0;
        if kind == SOURCES {
            return Ok(());
        }
        let source = client ^ order.digest;
        if answer.sources.iter().all(|[label, _]| fingerprint(label) != source) {
            return Err("the config has no such key source".into());
        }
        let mut standings = classifier.standings(client, source, self.now);
        self.table.update(self.now, client, |slot| {
            let plan = classifier.plan_names.as_ref().map_or(Some(None), |names| names.read(slot));
            answer.client = report(&mut standings, plan, self.orders, slot);
            Err::<(), ()>(())
        });
        let plan = answer.client.plan.clone();
        let shown = standings.iter_mut().find(|it| it.plan.unwrap_or_default() == plan);
        for (limit, account) in shown.into_iter().flat_map(|standing| &mut standing.shared) {
            let slot = &mut self.table.open(self.now, account.client).client;
            describe(limit, account, self.orders, slot, &mut answer.client.shared_limits);
            if let Some(fleet) = self.fleet.as_mut().filter(|_| kind == SHOW) {
                account.quota.windows.iter().for_each(|it| fleet.ask(account.client, it.scope));
            }
        }
        answer.client.has_override = classifier.has_override(client);
        let who = format!("client {} of {}", Digest(order.digest), order.label()[0]);
        match kind {
            SHOW => self.ask_fleet(&order, &standings),
            Order::BLOCK if lasts == 0 => self.enter(&[order], &format!("unblocked {who}"))?,
            Order::BLOCK => self.enter(&[order], &format!("blocked {who} for {lasts}s"))?,
            Order::RESET => self.reset(&order, &standings, &who)?,
            _ => {
                // One name can stand for another bucket on each plan.
                let mut grants = for_buckets(&order, &standings)?;
                let [_, limit] = grants.first().unwrap_or(&order).label();
                for grant in &mut grants {
                    if grant.label()[1] != limit {
                        return Err(format!("name one limit with --limit: {}", names(&standings)));
                    }
                    grant.grant_scope = order.id as u32 ^ grant.subject.scope;
                }
                let amount = order.amount;
                self.enter(&grants, &format!("granted {who} {amount} in {limit} for {lasts}s"))?;
            }
        }
        Ok(())
    }

    /// Has the controller fetch the client's debts, so that the next look shows the fleet's.
    fn ask_fleet(&mut self, order: &Order, standings: &[Standing]) {
        let Some(fleet) = &mut self.fleet else {
            return;
        };
        let client = order.subject.client;
        for bucket in for_buckets(order, standings).unwrap_or_default() {
            fleet.ask(client, bucket.subject.scope);
        }
        let grants = self.orders.in_force(Order::GRANT, self.now);
        for grant in grants.filter(|grant| grant.subject.client == client) {
            fleet.ask(client, grant.grant_scope);
        }
    }

    fn reset(&mut self, order: &Order, standings: &[Standing], who: &str) -> Result<(), String> {
        let mut resets = for_buckets(order, standings)?;
        resets.iter_mut().for_each(|reset| reset.kept_until = self.now + RESET_KEPT_FOR);
        // Only other replicas need to be told.
        self.enter(if self.fleet.is_some() { &resets } else { &[] }, &format!("reset {who}"))?;
        for Order { subject, .. } in resets {
            self.table.forgive(subject.client, subject.scope, self.now);
        }
        Ok(())
    }

    /// Enters all of the orders or none, and logs `what`.
    fn enter(&self, new: &[Order], what: &str) -> Result<(), String> {
        let (now, in_fleet, mut fits) = (self.now, self.fleet.is_some(), false);
        let stored = orders::update(self.store, now, &mut |book| {
            let mut all = book.first.clone();
            for mut order in new.iter().copied() {
                order.kept_until = order.kept_until.max(order.until);
                if let Some(place) = all.iter().position(|old| old.subject == order.subject) {
                    let old = all.remove(place);
                    if order.subject.kind == Order::GRANT && now < old.until {
                        (order.amount, order.until) =
                            (order.amount + old.amount, order.until.max(old.until));
                        order.grant_scope = old.grant_scope;
                    }
                    let outlasts = if in_fleet { old.kept_until } else { order.until };
                    order.kept_until = order.kept_until.max(outlasts);
                } else if in_fleet && order.until == order.made {
                    // It may lift an order that this replica has yet to hear of.
                    order.kept_until = now + RESET_KEPT_FOR;
                }
                all.extend((now < order.kept_until).then_some(order));
            }
            fits = all.len() <= MAX_ORDERS.max(book.first.len());
            if fits {
                book.first = all;
            }
        });
        match (stored, fits) {
            (false, _) => return Err("the proxy is too busy: try again".into()),
            (_, false) => return Err(format!("the limit of {MAX_ORDERS} live orders is reached")),
            _ => {}
        }
        log::warn!("tidegate {}: an operator {}", self.store.telemetry.label, printable(what));
        Ok(())
    }
}

/// The name and scope of each bucket that the client has on any plan. It may have a name on each.
fn buckets(standings: &[Standing]) -> Vec<(String, u32)> {
    let mut buckets = Vec::new();
    for (limit, account) in standings.iter().flat_map(|standing| &standing.accounts) {
        for window in &account.quota.windows {
            let bucket = (account.policy(limit, Tokens::ZERO).name_of(window), window.scope);
            if !buckets.contains(&bucket) {
                buckets.push(bucket);
            }
        }
    }
    buckets
}

fn names(standings: &[Standing]) -> String {
    let mut names = Vec::new();
    for (name, _) in buckets(standings) {
        if !names.contains(&name) {
            names.push(name);
        }
    }
    names.join(", ")
}

/// The order, once for each bucket that it names. With no name that is all of them.
fn for_buckets(order: &Order, standings: &[Standing]) -> Result<Vec<Order>, String> {
    let (mut orders, all) = (Vec::new(), buckets(standings));
    let [source, wanted] = order.label();
    for (name, scope) in &all {
        let mut order = *order;
        order.subject.scope = *scope;
        order.set_label(&source, name);
        // Labels are compared, since a long name is cut short in both.
        let is_new = orders.iter().all(|known: &Order| known.subject != order.subject);
        orders
            .extend((is_new && (wanted.is_empty() || order.label()[1] == wanted)).then_some(order));
    }
    match (orders.is_empty(), all.is_empty()) {
        (false, _) => Ok(orders),
        (_, true) => Err("the client has no quota".into()),
        _ => Err(format!("the client has no such limit, only: {}", names(standings))),
    }
}

/// Describes the client on its `plan` or, if that is not known, on the one that its buckets fit best.
fn report(
    standings: &mut [Standing],
    plan: Option<Option<&str>>,
    orders: &Orders,
    client: &mut Client,
) -> ClientReport {
    let fit = |standing: &Standing| {
        let windows = standing.accounts.iter().flat_map(|(_, account)| &account.quota.windows);
        windows.filter(|window| window.fits(client)).count()
    };
    let best = standings.iter().map(fit).max().unwrap_or(0);
    let mut report =
        ClientReport { seen: best > 0 || client.idle_for > Seconds::ZERO, ..Default::default() };
    let is_shown =
        |it: &&mut Standing| plan.map_or_else(|| fit(it) == best, |plan| it.plan == plan);
    let Some(Standing { plan: shown, terms, accounts, .. }) = standings.iter_mut().find(is_shown)
    else {
        return report;
    };
    (report.plan, report.plan_is_known) = (shown.unwrap_or_default().into(), plan.is_some());
    report.blocked_by_config = terms.blocks();
    report.weight = terms.weight.unwrap_or(1.0);
    report.priority = format!("{:?}", terms.priority.unwrap_or_default());
    for (limit, account) in accounts {
        describe(limit, account, orders, client, &mut report.limits);
    }
    report
}

/// Adds a report on each of the account's buckets, and on its cap.
fn describe(
    limit: &str,
    account: &mut Account,
    orders: &Orders,
    client: &mut Client,
    reports: &mut Vec<LimitReport>,
) {
    let in_flight = account.quota.inspect(client);
    for window in &account.quota.windows {
        let subject = Subject { client: account.client, scope: window.scope, kind: Order::GRANT };
        let grant = orders.in_force(Order::GRANT, client.now).find(|it| it.subject == subject);
        reports.push(LimitReport {
            name: account.policy(limit, Tokens::ZERO).name_of(window),
            size: window.burst.0,
            left: window.remaining() as f64,
            rate: Some(window.rate.0),
            period: window.cap.and(window.period).map(|period| period.0),
            full_in: window.wait_for(window.burst).0,
            granted: grant.map(|grant| grant.grant().left(window, client) as f64),
        });
    }
    reports.extend(in_flight.map(|[count, cap]| LimitReport {
        name: limit.into(),
        size: cap.into(),
        left: cap.saturating_sub(count).into(),
        ..LimitReport::default()
    }));
}

/// As much of a source's JSON as decides how its keys are spelt. Its texts are all plain ASCII.
fn spelling(source: &KeySource) -> String {
    let number = |bits: Option<u8>, default: u8| bits.unwrap_or(default);
    match (&source.header, &source.address) {
        (Some(name), _) => format!(r#"{{"header":"{name}"}}"#),
        (_, Some(address)) => format!(
            r#"{{"address":{{"ipv4_prefix":{},"ipv6_prefix":{}{}}}}}"#,
            number(address.ipv4_prefix, 32),
            number(address.ipv6_prefix, 64),
            match address.nat64_prefix.0.join(r#"",""#).as_str() {
                "" => String::new(),
                prefixes => format!(r#","nat64_prefix":["{prefixes}"]"#),
            }
        ),
        // Envoy hands over the numbers in both as doubles.
        _ if source.jwt_claim.is_some() || source.metadata.is_some() => {
            r#"{"jwt_claim":"n"}"#.into()
        }
        _ if source.path.is_some() => r#"{"path":"/**"}"#.into(),
        _ => {
            format!(r#"{{"all":[{}]}}"#, Vec::from_iter(source.all.iter().map(spelling)).join(","))
        }
    }
}
