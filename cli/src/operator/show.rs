//! `tidegate client show`.

use super::identify::Named;
use super::{TICK, Target};
use crate::status::table;
use crate::words::{self, duration, number, printable};
use anyhow::Result;
use tidegate::config::Rate;
use tidegate::request::digest::Digest;
use tidegate::runtime::operator::ClientReport;
use tidegate::units::seconds;

pub fn client(target: &Target, named: &Named, mut report: ClientReport) -> Result<String> {
    let command = &named.show;
    let mut status = target.status()?;
    if status.fleet.is_some() {
        // The first look has made the proxy fetch the client's use from Redis.
        std::thread::sleep(TICK);
        (report, status) = (target.listener.run(command)?.client, target.status()?);
    }
    let digest = Digest(command.digest).to_string();
    let is_own = |source: &str, own: &str| source == command.source && own == digest;
    let mut lines = vec![format!("Client {}", named.name()), terms(&report)];
    if report.blocked_by_config {
        lines.push("Blocked by the config.".into());
    }
    for order in
        status.orders.iter().filter(|it| is_own(&it.source, &it.digest) || named.is_veiled_in(it))
    {
        let span = duration(order.ends_in);
        lines.push(match order.kind.as_str() {
            "block" => format!("Blocked by an operator for another {span}."),
            _ => format!("Granted {} in {} for another {span}.", order.amount, order.limit),
        });
    }
    let mut ranked = status.heaviest.iter().chain(&status.most_rejected);
    lines.push(match ranked.find(|it| is_own(&it.source, &it.digest)) {
        Some(it) => format!(
            "On this proxy of late: {}/s sent, {}/s rejected, and {} in flight on average.",
            number(it.requests),
            number(it.rejected),
            number(it.in_flight)
        ),
        None if report.seen => "It is not among this proxy's heaviest clients.".into(),
        None => "This proxy has not seen it of late.".into(),
    });
    if let Some(problem) = status.fleet.and_then(|fleet| fleet.problem) {
        lines.push(format!("Redis is failing ({problem}), so these are this proxy's own counts."));
    }
    report.shared_limits.iter_mut().for_each(|limit| limit.name += " (everyone)");
    let rows = report.limits.iter().chain(&report.shared_limits).map(|limit| {
        let left = format!("{} of {}", limit.left, limit.size);
        let granted = limit.granted.map_or("-".into(), |left| left.to_string());
        let refill = |per_second| match limit.period.map(seconds) {
            Some(period) => words::rate(Rate { count: limit.size, period }),
            None => refill(per_second),
        };
        let (refill, full_in) = match limit.rate {
            Some(rate) if limit.full_in > 0.0 => (refill(rate), duration(limit.full_in)),
            Some(rate) => (refill(rate), "-".into()),
            None => (format!("{} in flight", limit.size - limit.left), "-".into()),
        };
        [limit.name.clone(), left, granted, refill, full_in]
    });
    let limits = table(["LIMIT", "LEFT", "GRANT LEFT", "TERMS", "FULL IN"], rows);
    let lines = Vec::from_iter(lines.iter().map(|line| printable(line))).join("\n");
    Ok(format!("{lines}\n\n{}", limits.unwrap_or("It has no quota.".into())))
}

fn terms(report: &ClientReport) -> String {
    let shown = if report.plan.is_empty() { "none" } else { &report.plan };
    let plan = match (report.plan_is_known, shown) {
        (true, _) => shown.into(),
        (false, "none") => "not known to this proxy; shown are the terms without one".into(),
        (false, _) => format!("not known to this proxy; shown are the terms of {shown}"),
    };
    let own = if report.has_override { ", with an override" } else { "" };
    let priority = report.priority.to_lowercase();
    format!("Plan: {plan}{own}. Weight {}, priority {priority}.", report.weight)
}

/// In the shortest unit that holds about a token or more.
fn refill(rate: f64) -> String {
    let units = [("s", 1.0), ("min", 60.0), ("h", 3600.0)];
    let (unit, span) =
        units.into_iter().find(|(_, span)| rate * span > 0.999).unwrap_or(("day", 86_400.0));
    format!("{}/{unit}", number(rate * span))
}
