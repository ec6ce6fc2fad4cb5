//! `tidegate client` and `tidegate ceiling`.

mod identify;
mod show;

use crate::listener::{Listener, POLL};
use crate::words::{count, duration, number, printable};
use anyhow::{Context, Result, bail, ensure};
use clap::{Args, Subcommand};
use identify::Named;
use std::thread::sleep;
use std::time::{Duration, Instant};
use tidegate::config::Rate;
use tidegate::runtime::operator::Command;
use tidegate::runtime::status::LimiterStatus;

/// The longest that a worker, or a replica's controller, goes without a tick.
const TICK: Duration = Duration::from_millis(500);
const DELIVERY_TIMEOUT: Duration = Duration::from_secs(6);

#[derive(Args)]
pub struct Place {
    /// The status listener, such as http://127.0.0.1:9902
    url: String,
    /// The limiter's name, if the proxy has several
    #[arg(long, value_name = "NAME")]
    limiter: Option<String>,
}

#[derive(Args)]
pub struct Who {
    #[command(flatten)]
    place: Place,
    /// The client's key or its digest; - for stdin, which keeps it out of the shell's history
    #[arg(allow_hyphen_values = true)]
    key: String,
    /// The key's source, such as header:x-api-key, if the config has several
    #[arg(long)]
    source: Option<String>,
    /// Take KEY for a key, even if it looks like a digest
    #[arg(long)]
    is_key: bool,
    /// Take KEY for a digest, even if the proxy has not seen it
    #[arg(long, conflicts_with = "is_key")]
    is_digest: bool,
    /// Words left over, which clap's own error would repeat.
    #[arg(hide = true)]
    rest: Vec<String>,
}

#[derive(Args)]
pub struct Span {
    /// How long it lasts, up to 31 days
    #[arg(long = "for", value_name = "TIME", default_value = "1h", value_parser = humantime::parse_duration)]
    lasts: Duration,
}

#[derive(Subcommand)]
pub enum Client {
    /// Show its plan, what is left in each limit, and any block or grant
    Show(Who),
    /// Refill its limits
    Reset {
        #[command(flatten)]
        who: Who,
        /// Only this limit, as `show` names it
        #[arg(long, value_name = "NAME")]
        limit: Option<String>,
    },
    /// Refuse its requests
    Block {
        #[command(flatten)]
        who: Who,
        #[command(flatten)]
        span: Span,
    },
    /// Lift a block
    Unblock(Who),
    /// Give it extra tokens in one limit
    #[command(override_usage = "tidegate client grant [OPTIONS] <URL> <KEY> <TOKENS>")]
    Grant {
        #[command(flatten)]
        who: Who,
        /// The limit, as `show` names it, if the client has several
        #[arg(long, value_name = "NAME")]
        limit: Option<String>,
        #[command(flatten)]
        span: Span,
    },
}

#[derive(Args)]
pub struct Ceiling {
    #[command(flatten)]
    place: Place,
    /// Such as 200 or 600/min; `none` lifts the cap
    rate: String,
    #[command(flatten)]
    span: Span,
}

impl Span {
    fn seconds(&self) -> Result<f64> {
        ensure!(self.lasts.as_secs() > 0, "--for must be a second or more");
        Ok(self.lasts.as_secs_f64())
    }
}

/// One limiter of one proxy.
struct Target {
    listener: Listener,
    name: String,
}

impl Target {
    fn find(place: &Place) -> Result<Self> {
        // A key in the URL's place would be sent to a name server.
        let has_port = |(_, rest): (&str, &str)| {
            rest.split(['/', '?']).next().is_some_and(|port| port.parse::<u16>().is_ok())
        };
        let is_url = place.url.contains("://") || place.url.rsplit_once(':').is_some_and(has_port);
        ensure!(is_url, "give the URL first, with its port or with http://");
        let listener = Listener::new(&place.url)?;
        let names = Vec::from_iter(listener.status()?.limiters.into_iter().map(|it| it.name));
        ensure!(!names.is_empty(), "no limiter shares this status filter's vm_id");
        let name = match (&place.limiter, names.as_slice()) {
            (Some(name), _) if names.contains(name) => name,
            (None, [only]) => only,
            _ => bail!("name one limiter with --limiter: {}", names.join(", ")),
        };
        Ok(Self { listener, name: name.clone() })
    }

    fn command(&self, action: &str) -> Command {
        Command { action: action.into(), limiter: self.name.clone(), ..Command::default() }
    }

    fn status(&self) -> Result<LimiterStatus> {
        let mut limiters = self.listener.status()?.limiters.into_iter();
        limiters.find(|it| it.name == self.name).context("the limiter is gone")
    }

    /// Waits until every worker follows a change, and says how far it has reached.
    fn reach(&self, done: &str) -> Result<String> {
        let began = Instant::now();
        sleep(TICK);
        let (status, reach) = loop {
            let status = self.status()?;
            let problem = match &status.fleet {
                None => {
                    break (status, "This changed one proxy: its config has no `fleet`.".into());
                }
                Some(fleet) if fleet.unsent_orders == 0 => {
                    let replicas = count(fleet.replicas, "replica");
                    break (status, format!("Redis has it, for a fleet of {replicas}."));
                }
                Some(fleet) => fleet.problem.clone(),
            };
            let late = (began.elapsed() > DELIVERY_TIMEOUT).then(|| "no answer in time".into());
            if let Some(problem) = problem.or(late) {
                bail!(
                    "Redis is failing ({problem}), so only this proxy has changed. {done} \
                     The proxy tells the fleet when Redis is back, unless it restarts first."
                );
            }
            sleep(POLL);
        };
        let shadow = if status.shadow {
            "\nThe limiter is in shadow mode, and refuses nothing."
        } else {
            ""
        };
        Ok(format!("{}\n{reach}{shadow}", printable(done)))
    }
}

pub fn client(mut client: Client) -> Result<String> {
    let amount = match &mut client {
        Client::Grant { who, .. } => {
            let tokens = who.rest.pop().and_then(|word| word.parse::<u64>().ok());
            tokens.context("give the number of tokens after the key")? as f64
        }
        _ => 0.0,
    };
    let (who, action, limit, lasts) = match &client {
        Client::Show(who) => (who, "show", None, 0.0),
        Client::Reset { who, limit } => (who, "reset", limit.clone(), 0.0),
        Client::Block { who, span } => (who, "block", None, span.seconds()?),
        Client::Unblock(who) => (who, "block", None, 0.0),
        Client::Grant { who, limit, span } => (who, "grant", limit.clone(), span.seconds()?),
    };
    ensure!(who.rest.is_empty(), "give one key, in quotes if it has spaces");
    let target = Target::find(&who.place)?;
    let readings = identify::clients(&target, who)?;
    ensure!(readings.iter().all(|it| !it.unsure) || action == "block", identify::UNSURE);
    let (action, limit) = (action.to_owned(), limit.unwrap_or_default());
    let mut said = Vec::new();
    for named in identify::meant(&target, readings, &client)? {
        let amount = if named.unsure { 1.0 } else { amount };
        let (action, limit) = (action.clone(), limit.clone());
        let command = Command { action, limit, amount, lasts, ..named.show.clone() };
        said.push(carry_out(&target, &client, &named, command)?);
    }
    match client {
        Client::Show(_) => Ok(said.join("\n\n")),
        _ => target.reach(&said.join(" ")),
    }
}

/// Runs the command for one client, and says what came of it.
fn carry_out(target: &Target, client: &Client, named: &Named, command: Command) -> Result<String> {
    let report = target.listener.run(&command)?.client;
    if let (Client::Unblock(_), Some(veil)) = (client, named.veil)
        && target.status()?.orders.iter().any(|order| named.is_veiled_in(order))
    {
        target.listener.run(&Command { digest: veil.0, ..command.clone() })?;
    }
    let name = format!("client {}", named.name());
    let span = duration(command.lasts);
    let mut done = match client {
        Client::Show(_) => return show::client(target, named, report),
        Client::Reset { .. } => format!("Reset {name}."),
        Client::Block { .. } => format!("Blocked {name} for {span}."),
        Client::Unblock(_) if report.blocked_by_config => {
            format!("Lifted any operator's block on {name}, but the config blocks it too.")
        }
        Client::Unblock(_) => format!("Unblocked {name}."),
        Client::Grant { .. } => {
            format!("Granted {name} {} for {span}.", count(command.amount as u64, "token"))
        }
    };
    if !report.seen {
        done += " This proxy has not seen it of late.";
    }
    if named.unsure {
        done += " What you gave may be a key or a digest, so this holds for both.";
    }
    Ok(done)
}

pub fn ceiling(Ceiling { place, rate, span }: Ceiling) -> Result<String> {
    let (amount, lasts, done) = if rate == "none" {
        (0.0, 0.0, "Lifted the cap on the ceiling.".into())
    } else {
        let rate = serde_json::from_value::<Rate>(rate.into()).context("the rate is not valid")?;
        let (rate, lasts) = (rate.per_second().0, span.seconds()?);
        (rate, lasts, format!("Capped the ceiling at {}/s for {}.", number(rate), duration(lasts)))
    };
    let target = Target::find(&place)?;
    target.listener.run(&Command { amount, lasts, ..target.command("ceiling") })?;
    target.reach(&done)
}
