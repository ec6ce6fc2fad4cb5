//! Windows, which are caps in periods aligned to UTC.

use std::time::SystemTime;
use tidegate_lab::repository_path;
use tidegate_tests::*;

#[tokio::test]
async fn a_month_is_a_cap_that_only_the_next_month_lifts() -> Result<()> {
    let days_ahead = tempfile::NamedTempFile::new()?;
    let library = repository_path("target/debug/examples/libclock.so");
    let limit = json!({"name": "monthly", "windows": ["20/month"]});
    let proxy = Setup::new()?
        .edit(|envoy| {
            envoy
                .env("LD_PRELOAD", &library.to_string_lossy())
                .env("CLOCK_JUMP_FILE", &days_ahead.path().to_string_lossy())
        })
        .limiter("caps", keyed(json!({"limits": [limit]})))
        .start()
        .await?;
    let limiter = proxy.limiter("caps").await?;
    assert_eq!(limiter.race(200, |_| by("ann")).await?, 20);

    let refused = limiter.send(&by("ann")).await?;
    let told = refused.header("ratelimit").unwrap();
    let left: u64 = told.strip_prefix(r#""monthly";r=0;t="#).unwrap().parse()?;
    let retry_after: u64 = refused.header("retry-after").unwrap().parse()?;
    assert!((left..=left + 60).contains(&retry_after), "{refused:?}");
    let into_day = (SystemTime::UNIX_EPOCH.elapsed()?.as_secs() + left) % 86_400;
    assert!(into_day < 45, "the reset is {into_day} s after midnight");

    let last_day = (left - 1) / 86_400;
    for (days, admitted) in [(last_day, 0), (last_day + 1, 20), (0, 0), (last_day + 2, 0)] {
        days_ahead.as_file().set_len(days)?;
        pause(0.2).await;
        assert_eq!(limiter.race(60, |_| by("ann")).await?, admitted, "{days} days ahead");
    }
    // Envoy renews its date twice a second.
    let date = async || Ok(limiter.send(&by("bob")).await?.header("date").unwrap().to_owned());
    until("the second of the month", date, |date| date.contains(", 02 ")).await.map(drop)
}
