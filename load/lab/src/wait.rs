use anyhow::{Context, Result};
use std::time::Duration;

/// Long enough for a busy machine to compile a module in V8.
pub const PATIENCE: Duration = Duration::from_secs(90);

/// Polls `probe` until it yields a value, for at most [`PATIENCE`].
pub async fn eventually<T>(what: &str, mut probe: impl AsyncFnMut() -> Option<T>) -> Result<T> {
    let polling = async {
        loop {
            if let Some(found) = probe().await {
                return found;
            }
            tokio::time::sleep(Duration::from_millis(25)).await;
        }
    };
    tokio::time::timeout(PATIENCE, polling).await.with_context(|| format!("waiting for {what}"))
}
