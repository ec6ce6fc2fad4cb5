//! From what an operator typed to a digest. The key itself never leaves this process.

use super::{Target, Who};
use crate::{read_key, secret_in_environment};
use anyhow::{Context, Result, bail};
use tidegate::config::KeySource;
use tidegate::request::digest::{SECRET_VARIABLE, Secret};
use tidegate::request::key::Source;
use tidegate::runtime::operator::{Command, PROBE};

/// The `show` command for the client.
pub fn client(target: &Target, who: &Who) -> Result<Command> {
    let text = read_key(&who.key)?;
    let answer = target.listener.run(&target.command("sources"))?;
    let [source, spelling] = choose(answer.sources, who.source.as_deref())?;
    let show = |digest| Command { source: source.clone(), digest, ..target.command("show") };
    let as_key = || -> Result<Command> {
        let spelling: KeySource = serde_json::from_str(&spelling)?;
        // A source with no spelling of its own takes keys as they are, as a query parameter does.
        let keys = Source::new(&with_plain_parts(spelling)).keys_named(&text);
        let key = keys.first().with_context(|| format!("that is not one client of {source}"))?;
        Ok(show(secret(target, answer.probe)?.digest(&key.text).0))
    };
    let is_hex = text.len() == 16 && text.bytes().all(|byte| byte.is_ascii_hexdigit());
    if !is_hex || who.is_key {
        return as_key();
    }
    // Some keys look like digests. One that the proxy knows as a key is a key.
    if let Ok(command) = as_key() {
        let digest = format!("{:016x}", command.digest);
        let status = target.status()?;
        let ranked = status.heaviest.iter().chain(&status.most_rejected).map(|it| &it.digest);
        let mut listed = ranked.chain(status.orders.iter().map(|it| &it.digest));
        if listed.any(|it| *it == digest) || target.listener.run(&command)?.client.seen {
            return Ok(command);
        }
    }
    Ok(show(u64::from_str_radix(&text, 16)?))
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
