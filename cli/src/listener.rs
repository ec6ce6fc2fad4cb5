//! Talking to a proxy's status listener.

use anyhow::{Context, Result, bail, ensure};
use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, Instant};
use tidegate::runtime::operator::{Answer, COMMAND_HEADER, Command, TOKEN_VARIABLE};
use tidegate::runtime::status::Status;
use ureq::Agent;
use ureq::http::Uri;

const TIMEOUT: Duration = Duration::from_secs(10);
/// Less than the time for which the proxy remembers a command, so that none is carried out twice.
const COMMAND_TIMEOUT: Duration = Duration::from_secs(8);
pub const POLL: Duration = Duration::from_millis(20);

pub struct Listener {
    uri: Uri,
    /// A URL's user, path and query can hold a secret, so errors give only its host and port.
    server: String,
    agent: Agent,
}

pub fn parse_status(json: &str) -> Result<Status> {
    serde_json::from_str(json).context(
        r#"that is not Tidegate's status view, which a filter with {"role": "status"} serves"#,
    )
}

impl Listener {
    pub fn new(url: &str) -> Result<Self> {
        let scheme = if url.contains("://") { "" } else { "http://" };
        let uri: Uri = format!("{scheme}{url}").parse().context("the URL is not valid")?;
        // A password with a `/`, `?` or `#` in it would be taken for the port.
        let misread = url.contains('@')
            && !uri.authority().is_some_and(|it| it.as_str().contains('@'))
            || url.matches('@').count() > 1;
        ensure!(!misread, "the URL is not valid: escape `@`, `/`, `?` and `#` in its password");
        let port = uri.port_u16().map_or(String::new(), |port| format!(":{port}"));
        let server = format!("{}{port}", uri.host().unwrap_or_default());
        ensure!(uri.scheme_str() == Some("http"), "cannot read {server}: only http:// is spoken");
        // The view is on loopback or behind a port-forward, where a web proxy cannot reach it.
        let agent =
            Agent::config_builder().proxy(None).timeout_global(Some(TIMEOUT)).build().into();
        Ok(Self { uri, server, agent })
    }

    pub fn with_history(self) -> Result<Self> {
        let mut parts = self.uri.clone().into_parts();
        parts.path_and_query = Some(format!("{}?history", self.uri.path()).parse()?);
        Ok(Self { uri: Uri::from_parts(parts)?, ..self })
    }

    pub fn status(&self) -> Result<Status> {
        let response = self.agent.get(&self.uri).call();
        let text = response.and_then(|mut response| response.body_mut().read_to_string());
        parse_status(&text.with_context(|| format!("cannot read {}", self.server))?)
    }

    /// Sends the command until a filter has answered it.
    pub fn run(&self, command: &Command) -> Result<Answer> {
        let command =
            Command { id: RandomState::new().hash_one(Instant::now()), ..command.clone() };
        let json = serde_json::to_vec(&command)?;
        let token = std::env::var_os(TOKEN_VARIABLE).unwrap_or_default();
        let authorization = [b"Bearer ", token.as_encoded_bytes().trim_ascii()].concat();
        let began = Instant::now();
        while began.elapsed() < COMMAND_TIMEOUT {
            let request = self.agent.post(&self.uri).header(COMMAND_HEADER, json.as_slice());
            let request = request.header("authorization", authorization.trim_ascii());
            let request = request.config().http_status_as_error(false).max_redirects(0).build();
            let mut response =
                request.send_empty().with_context(|| format!("cannot reach {}", self.server))?;
            let (status, body) = (response.status(), response.body_mut().read_to_vec()?);
            if status != 202 {
                let Ok(answer) = serde_json::from_slice::<Answer>(&body) else {
                    bail!("{} takes no commands ({status}): is its module older?", self.server);
                };
                return match &answer.error {
                    Some(error) => bail!("{error}; nothing was changed"),
                    None => Ok(answer),
                };
            }
            std::thread::sleep(POLL);
        }
        bail!("no filter answered in time; `tidegate status` shows whether anything changed")
    }
}
