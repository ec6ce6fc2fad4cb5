//! Runs the built `tidegate` command.

mod check;
mod reference;
mod status;

use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};

fn repository_path(relative: &str) -> PathBuf {
    [env!("CARGO_MANIFEST_DIR"), "..", relative].iter().collect()
}

fn tidegate(args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_tidegate"));
    command.args(args).env_remove("TIDEGATE_SECRET");
    command
}

/// Standard output on success, and standard error on a clean failure.
fn run(command: &mut Command, input: impl AsRef<[u8]>) -> Result<String, String> {
    let command = command.stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.stdin(Stdio::piped()).spawn().unwrap();
    // A command that fails early reads nothing.
    let _ = child.stdin.take().unwrap().write_all(input.as_ref());
    let output = child.wait_with_output().unwrap();
    let [out, err] = [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
    match output.status.code() {
        Some(0) => Ok(out),
        Some(1) => Err(err),
        _ => panic!("{}: {err}", output.status),
    }
}

#[track_caller]
fn assert_says(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "no {part:?} in:\n{text}");
    }
}
