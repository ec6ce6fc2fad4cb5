//! Why a config was refused. The text goes to Envoy's log, and a misplaced API key can be any value
//! or name in the config, so no value is repeated and a name only if it looks like a field's.

use serde_path_to_error::Segment;

/// Below this, two names are not one name and its misspelling.
const LEAST_SIMILARITY: f64 = 0.85;

/// Why a config was refused.
#[derive(Clone, Debug, PartialEq)]
pub struct ConfigError {
    /// Such as `rules[2].rate`; empty when the fault is in no one field.
    pub path: String,
    pub message: String,
}

impl ConfigError {
    pub fn new(path: impl Into<String>, message: impl Into<String>) -> Self {
        Self { path: path.into(), message: message.into() }
    }

    pub(super) fn of_json(error: &serde_path_to_error::Error<serde_json::Error>) -> Self {
        let (mut path, message) = (error.path().to_string(), error.inner().to_string());
        let last = error.path().iter().next_back();
        // The names of extra headers are not yet checked, and may be whole lines such as `name: value`.
        if let Some((section, _)) = path.split_once(".headers.") {
            path = format!("{section}.headers");
        }
        let Some((found, expected)) = message.rsplit_once(", expected ") else {
            return Self::new(path.trim_matches(['.', '?']), message);
        };
        let (kind, quoted) = found.split_once(['`', '"']).unwrap_or((found, ""));
        let name = quoted.strip_suffix('`').unwrap_or(quoted);
        let found = match kind {
            "unknown field " | "unknown variant " if misspells(name, expected) => found,
            "unknown field " if is_word(name) && !path.starts_with("overrides") => found,
            "unknown field " => {
                if let Some(Segment::Map { key }) = last {
                    path.truncate(path.strip_suffix(key).map_or(0, str::len));
                }
                "unknown field (not shown, as it may be a key)"
            }
            _ => kind.trim_end(),
        };
        Self::new(path.trim_matches(['.', '?']), format!("{found}, expected {expected}"))
    }
}

/// Whether `name` is nearly one of the names that `expected` quotes.
fn misspells(name: &str, expected: &str) -> bool {
    let mut known = expected.split('`').skip(1).step_by(2);
    known.any(|known| {
        name.len() <= known.len() + 3
            && strsim::jaro_winkler(&name.to_ascii_lowercase(), known) >= LEAST_SIMILARITY
    })
}

fn is_word(name: &str) -> bool {
    let capitals = name.bytes().filter(u8::is_ascii_uppercase).count();
    let letters = name.bytes().all(|byte| byte.is_ascii_alphabetic() || b"_$".contains(&byte));
    letters && capitals <= 2 && name.len() <= 20
}

impl std::fmt::Display for ConfigError {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        if !self.path.is_empty() {
            write!(f, "{}: ", self.path)?;
        }
        f.write_str(&self.message)
    }
}

impl std::error::Error for ConfigError {}
