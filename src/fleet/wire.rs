//! A pipeline of Redis commands as the body of one call, and its replies.

use crate::host::Host;
use redis_protocol::resp2::decode::decode_range;
use redis_protocol::resp2::encode::encode_borrowed;
use redis_protocol::resp2::types::{BorrowedFrame, RangeFrame};

pub const USERNAME_VARIABLE: &str = "TIDEGATE_REDIS_USERNAME";
pub const PASSWORD_VARIABLE: &str = "TIDEGATE_REDIS_PASSWORD";

/// Redis's error codes and what each means. Its own text is never shown: it can quote a password.
const PROBLEMS: [(&str, &str); 15] = [
    ("", "no answer in time"),
    ("", "an unexpected reply"),
    ("NOAUTH", "it wants TIDEGATE_REDIS_PASSWORD"),
    ("WRONGPASS", "it refused the user or password"),
    ("NOPERM", "its ACL forbids a command or key"),
    ("ERR ACL", "its ACL forbids a command or key"),
    ("READONLY", "it is read-only"),
    ("OOM", "it is out of memory"),
    ("DENIED", "it is in protected mode"),
    ("MISCONF", "it cannot save, and refuses writes"),
    ("LOADING", "it is loading its data"),
    ("MOVED", "another node has its keys; a Redis Cluster needs the type envoy.clusters.redis"),
    ("ASK", "its keys are moving to another node"),
    ("TRYAGAIN", "its keys are moving to another node"),
    ("CLUSTERDOWN", "the cluster is down"),
];

/// Why a sync failed.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
pub struct Problem(u32);

impl Problem {
    pub const SILENT: Self = Self(0);
    pub const UNEXPECTED: Self = Self(1);

    fn of(error: &[u8]) -> Self {
        let is = |code: &str| !code.is_empty() && error.starts_with(code.as_bytes());
        let known = PROBLEMS.iter().position(|(code, _)| is(code));
        known.map_or(Self::UNEXPECTED, |index| Self(index as u32))
    }

    pub fn text(self) -> &'static str {
        PROBLEMS.get(self.0 as usize).map_or("", |(_, text)| text)
    }
}

/// The start of every key. The braces keep one limiter's names from running into another's.
pub fn key_prefix(limiter: &str) -> String {
    format!("tidegate:v1:{{{limiter}}}:")
}

#[derive(Clone, Default)]
pub struct Pipeline {
    bytes: Vec<u8>,
    logs_in: bool,
}

impl Pipeline {
    /// Starts with `AUTH` if the VM has a password.
    pub fn new(host: &dyn Host) -> Self {
        let [user, password] =
            [USERNAME_VARIABLE, PASSWORD_VARIABLE].map(|name| host.env(name).unwrap_or_default());
        let mut pipeline = Self::default();
        match (user.trim_ascii(), password.trim_ascii()) {
            (_, []) => return pipeline,
            ([], password) => pipeline.command(&[b"AUTH", password]),
            (user, password) => pipeline.command(&[b"AUTH", user, password]),
        }
        pipeline.logs_in = true;
        pipeline
    }

    fn command(&mut self, words: &[&[u8]]) {
        let words: Vec<_> = words.iter().map(|word| BorrowedFrame::BulkString(word)).collect();
        let command = BorrowedFrame::Array(&words);
        let mut bytes = vec![0; command.encode_len(false)];
        if encode_borrowed(&mut bytes, &command, false).is_ok() {
            self.bytes.extend_from_slice(&bytes);
        }
    }

    /// The script is sent whole, so it matters not which server has it cached.
    pub fn eval(&mut self, script: &str, keys: &[String], argument: &[u8]) {
        let count = keys.len().to_string();
        let mut words = vec![b"EVAL", script.as_bytes(), count.as_bytes()];
        words.extend(keys.iter().map(String::as_bytes));
        words.push(argument);
        self.command(&words);
    }

    /// Envoy ends the call when Redis closes the connection.
    pub fn finish(mut self) -> Vec<u8> {
        self.command(&[b"QUIT"]);
        self.bytes
    }

    /// The replies to a pipeline that began as this one does.
    pub fn replies<'a>(&self, body: &'a [u8]) -> Replies<'a> {
        let mut replies = Replies { rest: body, login: None };
        if self.logs_in {
            replies.login = replies.next().err().filter(|problem| *problem != Problem::UNEXPECTED);
        }
        replies
    }
}

pub struct Replies<'a> {
    rest: &'a [u8],
    /// A refused login explains the errors after it.
    login: Option<Problem>,
}

impl<'a> Replies<'a> {
    pub fn next(&mut self) -> Result<&'a [u8], Problem> {
        let bytes = std::mem::take(&mut self.rest);
        // No script returns an array, and the parser would recurse into one.
        let (frame, length) = match bytes.first() {
            Some(b'*') => None,
            _ => decode_range(bytes).map_err(|_| Problem::UNEXPECTED)?,
        }
        .ok_or(Problem::SILENT)?;
        self.rest = bytes.get(length..).unwrap_or_default();
        let part = |(start, end)| bytes.get(start..end).unwrap_or_default();
        match frame {
            RangeFrame::BulkString(range) | RangeFrame::SimpleString(range) => Ok(part(range)),
            RangeFrame::Error(range) => Err(self.login.unwrap_or(Problem::of(part(range)))),
            _ => Err(Problem::UNEXPECTED),
        }
    }
}
