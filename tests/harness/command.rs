//! The `tidegate` command, which `make command` builds beside the tests.

use super::*;
use anyhow::ensure;
use tidegate::runtime::operator::TOKEN_VARIABLE;

pub const TOKEN: &str = "the operator's token";

/// The plugin, in a VM that takes an operator's commands.
pub fn with_token(plugin: Plugin) -> Plugin {
    plugin.env(TOKEN_VARIABLE, TOKEN)
}

pub fn tidegate(words: &str) -> Result<tokio::process::Command> {
    let program = std::env::current_exe()?.ancestors().nth(2).unwrap().join("tidegate");
    let mut command = tokio::process::Command::new(program);
    command.args(words.split(' ')).env_clear().kill_on_drop(true);
    Ok(command)
}

impl Limiter {
    pub fn status_url(&self) -> String {
        format!("http://{}", self.envoy.address(self.status_listener))
    }

    /// Runs `tidegate` with these words, of which `URL` stands for this limiter. Returns what it
    /// printed, as an error if it exited with 1.
    pub async fn command(&self, words: &str) -> Result<String> {
        self.command_with(TOKEN, words).await
    }

    pub async fn command_with(&self, token: &str, words: &str) -> Result<String> {
        let words = words.replace("URL", &format!("{} --limiter {}", self.status_url(), self.name));
        let mut command = tidegate(&words)?;
        command.env(TOKEN_VARIABLE, token);
        let output = command.output().await.expect("`make command` builds it");
        let text = String::from_utf8([output.stdout, output.stderr].concat())?;
        assert!(matches!(output.status.code(), Some(0 | 1)), "{words}: {text}");
        ensure!(output.status.success(), text);
        Ok(text)
    }
}

#[track_caller]
pub fn assert_says(text: impl ToString, parts: &[&str]) {
    let text = text.to_string();
    let text = Vec::from_iter(text.split_whitespace()).join(" ");
    for part in parts {
        assert!(text.contains(part), "no {part:?} in: {text}");
    }
}
