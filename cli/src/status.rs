//! `tidegate status`: the status view as tables.

use crate::listener::{Listener, parse_status};
use crate::words::{duration, number, percent, printable};
use crate::{STDIN, read_text};
use anyhow::Result;
use comfy_table::{Table, presets};
use tidegate::runtime::status::{
    ClientStatus, EndpointStatus, FleetStatus, LimiterStatus, OrderStatus, Status, UpstreamStatus,
};

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Period {
    Seconds,
    Hour,
    Day,
}

pub fn show(url: &str, period: Period) -> Result<String> {
    let status = match url {
        STDIN => parse_status(&read_text(STDIN.as_ref())?)?,
        url => Listener::new(url)?.status()?,
    };
    Ok(describe(&status, period))
}

pub fn describe(status: &Status, period: Period) -> String {
    let mut parts = vec![format!("Tidegate {}", printable(&status.version))];
    if status.limiters.is_empty() {
        parts.push("No limiter shares this status filter's vm_id.".into());
    }
    parts.extend(status.limiters.iter().flat_map(|it| limiter(it, period)));
    parts.join("\n\n")
}

fn limiter(limiter: &LimiterStatus, period: Period) -> impl Iterator<Item = String> {
    let mode = if limiter.shadow { "in shadow mode, rejecting nothing" } else { "enforcing" };
    let heading = printable(&format!(
        "Limiter {}: {mode}. Its controller ran {} ago, in the {}.",
        limiter.name,
        duration(limiter.controller.age),
        limiter.controller.run_by
    ));
    let (hour, day) = (&limiter.last_hour, &limiter.last_day);
    let (by_endpoint, heaviest, most_rejected) = match period {
        Period::Seconds => (&limiter.endpoints, &limiter.heaviest, &limiter.most_rejected),
        Period::Hour => (&hour.endpoints, &hour.heaviest, &hour.most_rejected),
        Period::Day => (&day.endpoints, &day.heaviest, &day.most_rejected),
    };
    let parts = [
        Some(heading),
        limiter.fleet.as_ref().map(fleet),
        orders(&limiter.orders),
        upstreams(&limiter.upstreams),
        crate::watch::charts(limiter),
        unrelieved(&limiter.upstreams),
        changes(&limiter.upstreams),
        endpoints(by_endpoint),
        clients("HEAVIEST", heaviest),
        clients("MOST REJECTED", most_rejected),
    ];
    parts.into_iter().flatten()
}

fn fleet(fleet: &FleetStatus) -> String {
    let synced = fleet
        .synced_ago
        .map_or("never synced".into(), |ago| format!("synced {} ago", duration(ago)));
    let mut text =
        format!("Fleet of {}: {synced}, with a backlog of {}.", fleet.replicas, fleet.backlog);
    if let Some(problem) = &fleet.problem {
        text += &format!(" Redis is failing ({problem}), so this proxy keeps to its last share.");
    }
    if let Some(cap) = fleet.cap {
        text += &format!(" An operator has capped the fleet's ceiling at {}.", per_second(cap));
    }
    printable(&text)
}

fn orders(orders: &[OrderStatus]) -> Option<String> {
    let rows = orders.iter().map(|order| {
        let what = match order.kind.as_str() {
            "grant" => format!("grant of {} in {}", order.amount, order.limit),
            "ceiling" => format!("ceiling of {}", per_second(order.amount)),
            kind => kind.into(),
        };
        [what, or_dash(&order.digest), or_dash(&order.source), duration(order.ends_in)]
    });
    table(["ORDER", "CLIENT", "SOURCE", "ENDS IN"], rows)
}

fn upstreams(upstreams: &[UpstreamStatus]) -> Option<String> {
    let known = |value: Option<f64>, show: fn(f64) -> String| value.map_or("unknown".into(), show);
    // A faded share never quite reaches zero.
    let percent = |share: f64| percent((share * 1e5).round() / 1e5);
    let rows = upstreams.iter().map(|upstream| {
        let limit = upstream.in_flight_limit.map(f64::round);
        let limit = limit.map_or(String::new(), |limit| format!(" of {limit}"));
        [
            or_dash(&upstream.cluster),
            upstream.state.clone(),
            ceiling(upstream.ceiling),
            format!("{}{limit}", upstream.in_flight),
            upstream.queued.to_string(),
            known(upstream.signals.latency_p95, duration),
            known(upstream.signals.normal_latency, duration),
            known(upstream.signals.error_rate, percent),
            known(upstream.signals.saturation, percent),
        ]
    });
    let header = [
        "UPSTREAM",
        "STATE",
        "CEILING",
        "IN FLIGHT",
        "QUEUED",
        "P95",
        "NORMAL",
        "ERRORS",
        "SATURATION",
    ];
    table(header, rows)
}

fn unrelieved(upstreams: &[UpstreamStatus]) -> Option<String> {
    let lines = upstreams.iter().filter_map(|upstream| {
        let (cluster, why) = (or_dash(&upstream.cluster), upstream.unrelieved.as_ref()?);
        Some(printable(&format!(
            "Upstream {cluster} stays over a target, and nothing is held back: {why}."
        )))
    });
    lines.reduce(|lines, line| format!("{lines}\n{line}"))
}

fn endpoints(endpoints: &[EndpointStatus]) -> Option<String> {
    let rows = endpoints.iter().map(|endpoint| {
        [
            endpoint.template.clone(),
            or_dash(&endpoint.cluster),
            if endpoint.bounded { "yes" } else { "no" }.into(),
            number(endpoint.in_flight),
            per_second(endpoint.requests),
            per_second(endpoint.rejected),
        ]
    });
    table(["ENDPOINT", "UPSTREAM", "BOUNDED", "IN FLIGHT", "REQUESTS", "REJECTED"], rows)
}

fn changes(upstreams: &[UpstreamStatus]) -> Option<String> {
    let mut changes: Vec<_> = upstreams
        .iter()
        .flat_map(|upstream| upstream.changes.iter().map(move |change| (upstream, change)))
        .collect();
    changes.sort_by(|(_, a), (_, b)| a.ago.total_cmp(&b.ago));
    let rows = changes.into_iter().map(|(upstream, change)| {
        [
            format!("{} ago", duration(change.ago)),
            or_dash(&upstream.cluster),
            ceiling(change.from),
            ceiling(change.to),
            change.reason.clone(),
        ]
    });
    table(["CHANGED", "UPSTREAM", "FROM", "TO", "WHY"], rows)
}

fn clients(title: &str, clients: &[ClientStatus]) -> Option<String> {
    let rows = clients.iter().map(|client| {
        [
            client.digest.clone(),
            client.source.clone(),
            client.key.clone().unwrap_or("-".into()),
            number(client.in_flight),
            per_second(client.requests),
            per_second(client.rejected),
        ]
    });
    table([title, "SOURCE", "KEY", "IN FLIGHT", "REQUESTS", "REJECTED"], rows)
}

fn or_dash(name: &str) -> String {
    match name {
        "" => "-".into(),
        name => name.into(),
    }
}

pub fn per_second(rate: f64) -> String {
    format!("{}/s", number(rate))
}

fn ceiling(rate: Option<f64>) -> String {
    rate.map_or("none".into(), per_second)
}

/// None when there are no rows.
pub fn table<const N: usize>(
    header: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> Option<String> {
    let mut table = Table::new();
    table.load_preset(presets::NOTHING).set_header(header);
    table.add_rows(rows.map(|row| row.map(|cell| printable(&cell))));
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    (!table.is_empty()).then(|| table.trim_fmt())
}
