//! The `tidegate` command.

mod check;
mod status;
mod words;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use std::io::{ErrorKind, Read, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use tidegate::config::Config;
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
    },
    /// Print the digest that stands for a key, given the proxy's TIDEGATE_SECRET
    Digest {
        /// The client's key; - for stdin, which keeps it out of the shell's history
        key: String,
    },
}

/// Names standard input in place of a file, URL or key.
const STDIN: &str = "-";

fn main() -> ExitCode {
    let results = match Command::parse() {
        Command::Check { files } => files.iter().flat_map(|file| check::file(file)).collect(),
        Command::Schema => vec![schema()],
        Command::Status { url } => vec![status::show(&url)],
        Command::Digest { key } => vec![digest(key)],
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
    let mut bytes = Vec::new();
    if path == Path::new(STDIN) {
        std::io::stdin().read_to_end(&mut bytes)?;
    } else {
        bytes = std::fs::read(path)?;
    }
    let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!malformed, "the text is not UTF-8; save it as UTF-8");
    Ok(text.into_owned())
}

fn schema() -> Result<String> {
    Ok(serde_json::to_string_pretty(&schemars::schema_for!(Config))?)
}

fn digest(mut key: String) -> Result<String> {
    let secret = std::env::var_os(SECRET_VARIABLE)
        .filter(|secret| !secret.as_encoded_bytes().trim_ascii().is_empty())
        .with_context(|| {
            format!(
                "set {SECRET_VARIABLE} to the proxy's value; \
                 a proxy without one uses a random secret, and its digests cannot be matched"
            )
        })?;
    if key == STDIN {
        key = read_text(Path::new(STDIN))?;
    }
    ensure!(!key.trim().is_empty(), "the key is blank");
    ensure!(!key.trim().contains('\n'), "give one key, on one line");
    let secret = Secret::new(secret.as_encoded_bytes());
    Ok(secret.digest(key.as_bytes()).to_string())
}
