//! What the native build cannot run. It is here so that `tidegate check` can say so too.

use crate::config::{Config, ConfigError, KeySource};

/// Envoy shows a dynamic module only the top level of each filter's metadata. A source that goes
/// deeper would never have a value, and would make every client anonymous.
pub fn check_readable(config: &Config) -> Result<(), ConfigError> {
    let plans = config.plans.iter().flat_map(|plans| &plans.from);
    let sources = config.key_sources().chain(plans);
    sources.flat_map(|source| source.all.iter().chain([source])).try_for_each(check_source)
}

fn check_source(source: &KeySource) -> Result<(), ConfigError> {
    if source.jwt_claim.is_some() {
        let message = "the native build cannot read verified claims; have jwt_authn copy the claim \
            with claim_to_headers and use that header, or load tidegate.wasm";
        return Err(ConfigError::new("jwt_claim", message));
    }
    if source.metadata.as_ref().is_some_and(|path| path.0.len() != 2) {
        let message = "the native build reads only a filter's name and one key under it; put the \
            value there or in a header, or load tidegate.wasm";
        return Err(ConfigError::new("metadata", message));
    }
    Ok(())
}
