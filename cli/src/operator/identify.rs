//! From what an operator typed to a digest. The key itself never leaves this process.

use super::{Client, Target, Who};
use crate::{read_key, secret_in_environment};
use anyhow::{Context, Result, bail, ensure};
use tidegate::admit::quota::Table;
use tidegate::config::KeySource;
use tidegate::request::digest::{Digest, SECRET_VARIABLE, Secret, fingerprint};
use tidegate::request::key::Source;
use tidegate::runtime::operator::{Command, PROBE};
use tidegate::runtime::status::{LimiterStatus, OrderStatus};

pub const UNSURE: &str = "this proxy has not seen such a key or such a digest of late: \
                          say which it is with --is-key or --is-digest";

pub struct Named {
    pub show: Command,
    /// The word was taken for a key, and may as well be a digest.
    pub unsure: bool,
    /// The word was taken for a number, which Envoy rounds to another.
    pub rounded: bool,
    /// What stands for the client in a block that was given while its digest was unknown.
    pub veil: Option<Digest>,
}

impl Named {
    /// Such as `0123456789abcdef of jwt_claim:sub`.
    pub fn name(&self) -> String {
        let how = if self.rounded { " (as a number, which Envoy rounds)" } else { "" };
        format!("{} of {}{how}", Digest(self.show.digest), self.show.source)
    }

    pub fn is_veiled_in(&self, order: &OrderStatus) -> bool {
        is_unsure(order)
            && order.source == self.show.source
            && self.veil.is_some_and(|veil| veil.to_string() == order.digest)
    }
}

fn is_unsure(order: &OrderStatus) -> bool {
    order.kind == "block" && order.amount > 0.0
}

/// Every client that the word may name, the literal one first. A large number names two.
pub fn clients(target: &Target, who: &Who) -> Result<Vec<Named>> {
    let text = read_key(&who.key)?;
    let answer = target.listener.run(&target.command("sources"))?;
    let [source, spelling] = choose(answer.sources, who.source.as_deref())?;
    let secret = secret(target, answer.probe);
    let named = {
        let secret = secret.as_ref().ok().copied();
        let show = Command { source: source.clone(), ..target.command("show") };
        move |digest: Digest, rounded| Named {
            show: Command { digest: digest.0, ..show.clone() },
            unsure: false,
            rounded,
            veil: secret.map(|secret| secret.veil(digest)),
        }
    };
    // A source with no spelling of its own takes keys as they are, as a query parameter does.
    let keys = Source::new(&with_plain_parts(serde_json::from_str(&spelling)?)).keys_named(&text);
    let mut keys = Vec::from_iter(keys.iter().map(|key| (&key.text, key.rounded)));
    keys.dedup_by_key(|key| key.0);
    let as_key = keys
        .first()
        .with_context(|| format!("that is not one client of {source}"))
        .and_then(|_| {
            let secret = secret?;
            Ok(Vec::from_iter(
                keys.iter().map(|(text, rounded)| named(secret.digest(text), *rounded)),
            ))
        });
    let as_digest = u64::from_str_radix(&text, 16).ok().filter(|_| text.len() == 16).map(Digest);
    ensure!(
        who.is_key || as_digest != Some(Digest(0)),
        "that digest stands for the requests with no key: set `client.anonymous` or `client.missing`"
    );
    if who.is_digest {
        return Ok(vec![named(as_digest.context("a digest is 16 hex digits")?, false)]);
    }
    let Some(digest) = as_digest.filter(|it| !who.is_key && it.to_string() == text) else {
        return as_key;
    };

    // Some keys look like digests, so the word is sent only if the proxy has itself named it as one.
    let listed = listed_digests(&target.status()?);
    let is_listed = |reading: Digest| Ok(listed.contains(&reading.to_string()));
    let is_in_table = |reading: Digest| {
        let id = reading.client(fingerprint(&source));
        let ask = Command { digest: Table::set_of(id), ..target.command("neighbours") };
        Ok(target.listener.run(&ask)?.neighbours.contains(&id))
    };
    let of_key = Vec::from_iter(as_key.iter().flatten().map(|it| Digest(it.show.digest)));
    for is_known in [&is_listed as &dyn Fn(Digest) -> Result<bool>, &is_in_table] {
        for reading in &of_key {
            if is_known(*reading)? {
                return as_key;
            }
        }
        if is_known(digest)? {
            return Ok(vec![named(digest, false)]);
        }
    }
    let mut readings = as_key.context(UNSURE)?;
    readings[0].unsure = true;
    Ok(readings)
}

/// Those of the `readings` that `action` is for. Only requests tell whether an id is a number or a
/// string, so all are meant unless the proxy has seen the literal one.
pub fn meant(target: &Target, readings: Vec<Named>, action: &Client) -> Result<Vec<Named>> {
    if readings.len() == 1 {
        return Ok(readings);
    }
    let status = target.status()?;
    let mut seen = Vec::new();
    for Named { show, .. } in &readings {
        let is_ranked = ranked_digests(&status).contains(&Digest(show.digest).to_string());
        seen.push(is_ranked || target.listener.run(show)?.client.seen);
    }
    let is_blocked = |named: &Named| {
        let digest = Digest(named.show.digest).to_string();
        let mut blocks = status.orders.iter().filter(|it| it.kind == "block");
        blocks.any(|it| it.source == named.show.source && it.digest == digest)
    };
    let is_meant = |(index, named): &(usize, Named)| match action {
        // The block may date from before the client was seen.
        Client::Unblock(_) if is_blocked(named) => true,
        _ if seen[0] => *index == 0,
        Client::Show(_) => seen[*index] || !seen.contains(&true),
        _ => true,
    };
    Ok(readings.into_iter().enumerate().filter(is_meant).map(|(_, named)| named).collect())
}

fn ranked_digests(status: &LimiterStatus) -> Vec<String> {
    let longer = [&status.last_hour, &status.last_day].map(|it| [&it.heaviest, &it.most_rejected]);
    let rankings = longer.into_iter().flatten().chain([&status.heaviest, &status.most_rejected]);
    rankings.flatten().map(|it| it.digest.clone()).collect()
}

fn listed_digests(status: &LimiterStatus) -> Vec<String> {
    let ordered = status.orders.iter().filter(|it| !is_unsure(it)).map(|it| it.digest.clone());
    ranked_digests(status).into_iter().chain(ordered).collect()
}

fn with_plain_parts(mut source: KeySource) -> KeySource {
    source.all = source.all.into_iter().map(with_plain_parts).collect();
    source.query = (source.all.is_empty() && source.path.is_none()).then(String::new);
    source
}

/// `wanted` is a label, or the name after its colon.
fn choose(mut sources: Vec<[String; 2]>, wanted: Option<&str>) -> Result<[String; 2]> {
    sources.sort();
    sources.dedup_by(|a, b| a[0] == b[0]);
    let labels = Vec::from_iter(sources.iter().map(|[label, _]| label.as_str())).join(", ");
    if let Some(wanted) = wanted {
        let exact = sources.iter().any(|[label, _]| label == wanted);
        sources.retain(|[label, _]| {
            let name = label.split_once(':').map_or("", |(_, name)| name);
            label == wanted
                || !exact && [label, name].iter().any(|it| it.eq_ignore_ascii_case(wanted))
        });
    }
    match <[_; 1]>::try_from(sources) {
        Ok([source]) => Ok(source),
        Err(_) if labels.is_empty() => bail!("the config has no key, so it tells no clients apart"),
        Err(_) => bail!("name one key source with --source: {labels}"),
    }
}

/// The secret that gives `probe`: this process's own, or else the listener's.
fn secret(target: &Target, probe: u64) -> Result<Secret> {
    let fits = |secret: &Secret| secret.digest(PROBE).0 == probe;
    if let Some(own) = secret_in_environment().filter(fits) {
        return Ok(own);
    }
    let advice = || format!("give a digest, or set {SECRET_VARIABLE} to the limiter's value");
    let key = target.listener.run(&target.command("digest_key")).with_context(advice)?.digest_key;
    key.map(Secret::from_key).filter(fits).with_context(advice)
}
