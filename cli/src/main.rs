//! The `tidegate` command.

mod check;
mod listener;
mod operator;
mod status;
mod watch;
mod words;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use schemars::{Schema, generate::SchemaSettings, transform::RecursiveTransform};
use serde_json::Value;
use std::io::{ErrorKind, Read, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use tidegate::config::{Config, MAX_CONFIG_BYTES};
use tidegate::request::digest::{SECRET_VARIABLE, Secret};

/// Overload protection for Envoy and Istio.
#[derive(Parser)]
#[command(name = "tidegate", version)]
enum Command {
    /// Validate a config and say what it will do
    Check {
        /// Plugin JSON or YAML, or an Envoy config or manifest that embeds one; - for stdin
        #[arg(required = true, value_name = "FILE")]
        files: Vec<PathBuf>,
    },
    /// Print the config's JSON Schema
    Schema,
    /// Show a proxy's ceilings, signals and heaviest clients
    Status {
        /// The status listener, such as http://127.0.0.1:9902; - for its JSON on stdin
        url: String,
        /// Add charts of the last minutes, and redraw every 2 s
        #[arg(long)]
        watch: bool,
        /// The time that the rankings cover
        #[arg(long, value_enum, default_value = "seconds")]
        last: status::Period,
    },
    /// Look up, reset, block or top up one client, given the proxy's TIDEGATE_ADMIN_TOKEN
    #[command(subcommand)]
    Client(operator::Client),
    /// Cap the ceiling for a while, given the proxy's TIDEGATE_ADMIN_TOKEN
    Ceiling(operator::Ceiling),
    /// Print the digest that stands for a key, given the proxy's TIDEGATE_SECRET
    Digest {
        /// The client's key; - for stdin, which keeps it out of the shell's history
        #[arg(required = true, allow_hyphen_values = true, value_name = "KEY")]
        words: Vec<String>,
    },
}

/// Names standard input in place of a file, URL or key.
const STDIN: &str = "-";
/// Room for the largest config, as YAML inside a manifest.
const MAX_INPUT_BYTES: usize = 2 * MAX_CONFIG_BYTES;

fn main() -> ExitCode {
    let results = match Command::parse() {
        Command::Check { files } => files.iter().flat_map(|file| check::file(file)).collect(),
        Command::Schema => vec![schema()],
        Command::Status { url, watch: true, last } => vec![watch::run(&url, last)],
        Command::Status { url, last, .. } => vec![status::show(&url, last)],
        Command::Client(client) => vec![operator::client(client)],
        Command::Ceiling(ceiling) => vec![operator::ceiling(ceiling)],
        Command::Digest { words } => vec![digest(words)],
    };
    let mut exit = ExitCode::SUCCESS;
    for result in results {
        if let Err(error) = result.and_then(print) {
            eprintln!("error: {}", words::printable(&format!("{error:#}")));
            exit = ExitCode::FAILURE;
        }
    }
    exit
}

fn print(text: String) -> Result<()> {
    match writeln!(std::io::stdout(), "{text}") {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

fn read_text(path: &Path) -> Result<String> {
    let input: Box<dyn Read> = match path == Path::new(STDIN) {
        true => Box::new(std::io::stdin()),
        false => Box::new(std::fs::File::open(path)?),
    };
    let mut bytes = Vec::new();
    input.take(MAX_INPUT_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    ensure!(
        bytes.len() <= MAX_INPUT_BYTES,
        "too large: the size limit is {} MiB",
        MAX_INPUT_BYTES >> 20
    );
    let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!malformed, "the text is not UTF-8; save it as UTF-8");
    Ok(text.into_owned())
}

fn schema() -> Result<String> {
    let settings = SchemaSettings::default().with_transform(RecursiveTransform(allow_quotes));
    Ok(serde_json::to_string_pretty(&settings.into_generator().into_root_schema_for::<Config>())?)
}

/// A number or a boolean may stand in quotes.
fn allow_quotes(schema: &mut Schema) {
    let mut types = match schema.get("type") {
        Some(Value::Array(types)) => types.clone(),
        other => Vec::from_iter(other.cloned()),
    };
    let pattern = match types.first().and_then(Value::as_str) {
        _ if types.contains(&"string".into()) => return,
        Some("integer" | "number") => "^[0-9][0-9.eE+-]*$",
        Some("boolean") => "^(true|false)$",
        _ => return,
    };
    types.push("string".into());
    schema.insert("type".into(), types.into());
    schema.insert("pattern".into(), pattern.into());
}

/// Takes every argument, since clap's error for one too many would repeat it.
fn digest(words: Vec<String>) -> Result<String> {
    let [key] = words.try_into().ok().context("give one key, in quotes if it has spaces")?;
    let secret = secret_in_environment().with_context(|| {
        format!(
            "set {SECRET_VARIABLE} to the proxy's value; \
             a proxy without one uses a random secret, and its digests cannot be matched"
        )
    })?;
    Ok(secret.digest(read_key(&key)?.as_bytes()).to_string())
}

fn secret_in_environment() -> Option<Secret> {
    let secret = std::env::var_os(SECRET_VARIABLE)?.into_encoded_bytes();
    (!secret.trim_ascii().is_empty()).then(|| Secret::new(&secret))
}

fn read_key(word: &str) -> Result<String> {
    let key = if word == STDIN { read_text(Path::new(STDIN))? } else { word.into() };
    ensure!(!key.trim().is_empty(), "the key is blank");
    ensure!(!key.trim().contains('\n'), "give one key, on one line");
    Ok(key.trim_ascii().into())
}
