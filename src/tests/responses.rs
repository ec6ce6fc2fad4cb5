//! What clients are told.

use crate::runtime::limiter::Reply;
use crate::testing::test;
use crate::testing::{ANN, Fields, ID, Proxy, for_all, header};
use serde_json::{Value, json};

const GRPC: Fields = &[(ID, "ann"), ("content-type", "application/grpc")];

fn number(reply: &Reply, name: &str) -> f64 {
    header(reply, name).unwrap().parse().unwrap()
}

fn added(proxy: &Proxy, upstream_says: Fields) -> Vec<String> {
    let headers = proxy.answer(&proxy.open(ANN), upstream_says);
    let line = |(name, value)| format!("{name}: {value}");
    headers.into_iter().map(line).collect()
}

/// A client that has just spent its burst and must wait `wait` seconds for a token.
fn drained(wait: u32) -> Proxy {
    let rate = format!("1/{wait}s");
    let proxy = Proxy::new(1, json!({"client": {"rate": rate, "burst": 3}}));
    assert_eq!(proxy.burst(3, ANN), 3);
    proxy
}

#[test]
fn the_advertised_wait_is_the_true_one_rounded_up_to_a_second() {
    for_all(100, (2..86_400u32, 0..86_400u32), |(wait, gone)| {
        let (proxy, gone) = (drained(wait), gone % (wait - 1));
        proxy.skip(f64::from(gone) + 0.5);
        let told = format!(r#""default";r=0;t={}"#, wait - gone);
        assert_eq!(header(&proxy.rejection(ANN), "ratelimit"), Some(&*told));
        proxy.skip(f64::from(wait - gone - 1));
        assert!(!proxy.admits(ANN), "{told} was a second too long");
        proxy.skip(1.0);
        assert!(proxy.admits(ANN), "{told} was too short");
    });
}

#[test]
fn retry_after_is_never_early_and_its_jitter_is_bounded() {
    for wait in [1, 2, 5, 6, 7, 13, 60, 3600, 86_400] {
        let (proxy, wait) = (drained(wait), f64::from(wait));
        let replies = [(); 50].map(|()| proxy.rejection(GRPC));
        let latest = wait + (wait / 5.0).clamp(1.0, 60.0);
        for reply in &replies {
            let (seconds, pushback) =
                (number(reply, "retry-after"), number(reply, "grpc-retry-pushback-ms") / 1e3);
            assert!((wait..=latest).contains(&seconds), "{seconds}");
            assert!((wait..=latest + 0.01).contains(&pushback), "{pushback}");
        }
        let told = replies.map(|reply| number(&reply, "grpc-retry-pushback-ms") / 1e3);
        let soonest = told.into_iter().fold(f64::INFINITY, f64::min);
        assert!(told.iter().any(|late| late - soonest > (latest - wait) / 2.0));
        proxy.skip(soonest);
        assert!(proxy.admits(ANN));
    }
}

#[test]
fn each_dialect_describes_the_clients_own_quota() {
    let ietf = [
        r#"ratelimit-policy: "default";q=100;w=2, "default-3600s";q=1000;w=3600"#,
        r#"ratelimit: "default";r=99;t=1, "default-3600s";r=999;t=3600"#,
    ];
    let envoy = [
        "x-ratelimit-limit: 100, 100;w=2, 1000;w=3600",
        "x-ratelimit-remaining: 99",
        "x-ratelimit-reset: 1",
    ];
    let spring = [
        "x-ratelimit-remaining: 99",
        "x-ratelimit-replenish-rate: 50",
        "x-ratelimit-burst-capacity: 100",
        "x-ratelimit-requested-tokens: 1",
    ];
    for (dialect, expected) in
        [("ietf", &ietf[..]), ("envoy", &envoy), ("spring", &spring), ("none", &[])]
    {
        let config = json!({
            "client": {"rate": 50, "burst": 100, "windows": ["1000/h"]},
            "ceiling": {"rate": 7},
            "response": {"dialect": dialect},
        });
        assert_eq!(added(&Proxy::new(1, config), &[]), expected);
    }
}

#[test]
fn quota_headers_stay_off_responses_that_a_shared_cache_may_store() {
    const CONTROL: &str = "cache-control";
    const MODIFIED: (&str, &str) = ("last-modified", "Thu, 01 Jan 2026 00:00:00 GMT");
    let proxy = Proxy::new(1, json!({"client": {"rate": 100}}));
    let storable: [Fields; 8] = [
        &[(CONTROL, "public")],
        &[(CONTROL, "Max-Age=60")],
        &[(CONTROL, "no-transform, s-maxage=5")],
        &[(CONTROL, "no-transform"), (CONTROL, "public")],
        &[(CONTROL, r#"max-age=60, private="set-cookie""#)],
        &[(CONTROL, "private"), ("cdn-cache-control", "max-age=60")],
        &[("expires", MODIFIED.1)],
        &[MODIFIED],
    ];
    for fields in storable {
        assert!(added(&proxy, fields).is_empty(), "{fields:?}");
    }
    let personal: [Fields; 4] = [
        &[],
        &[(CONTROL, "max-age=60, Private")],
        &[(CONTROL, "no-store")],
        &[(CONTROL, "private"), MODIFIED],
    ];
    for fields in personal {
        assert_eq!(added(&proxy, fields).len(), 2, "{fields:?}");
    }
}

#[test]
fn a_rejection_names_its_cause_and_the_window_that_ran_out() {
    let problem = |config| {
        let proxy = Proxy::new(1, config);
        assert!(proxy.admits(ANN));
        let reply = proxy.rejection(ANN);
        assert_eq!(header(&reply, "cache-control"), Some("no-store"));
        assert_eq!(header(&reply, "x-envoy-ratelimited"), Some("true"));
        let problem: Value = serde_json::from_slice(&reply.body).unwrap();
        assert_eq!(problem["status"], reply.status);
        let kind = problem["type"].as_str().unwrap().split_once('#').unwrap().1;
        json!([reply.status, kind, problem["violated-policies"]])
    };
    let response = json!({"capacity": {"status": 503}});
    assert_eq!(
        problem(json!({"client": {"rate": 9, "windows": ["1/min"]}, "response": response})),
        json!([429, "quota-exceeded", ["default-60s"]])
    );
    assert_eq!(
        problem(json!({"ceiling": {"rate": 1}, "response": response})),
        json!([503, "temporary-reduced-capacity", null])
    );
}

#[test]
fn a_blocked_client_is_not_told_to_retry() {
    let proxy = Proxy::new(1, json!({"overrides": [{"key": "ann", "burst": 0}]}));
    let reply = proxy.rejection(GRPC);
    assert_eq!(header(&reply, "retry-after"), None);
    assert_eq!(header(&reply, "grpc-retry-pushback-ms"), Some("-1"));
    assert_eq!(reply.grpc_status, Some(8));
}

#[test]
fn no_more_than_what_remains_fits_in_the_time_that_is_told() {
    for_all(100, (2..3000u32, 1..20usize, 0.0..0.4), |(period, spent, part)| {
        let proxy = Proxy::new(1, json!({"client": {"rate": format!("1/{period}s"), "burst": 21}}));
        proxy.burst(spent, ANN);
        proxy.skip(part * f64::from(period));
        let told = added(&proxy, &[]).remove(1);
        let (left, time) = told.split_once(";r=").unwrap().1.split_once(";t=").unwrap();
        proxy.skip(time.parse::<f64>().unwrap() - 0.001);
        assert_eq!(proxy.burst(30, ANN).to_string(), left, "{told}");
    });
}

#[test]
fn the_upstreams_own_quota_headers_are_joined_or_the_tighter_are_kept() {
    const OURS: &str = r#"ratelimit: "default";r=4;t=60"#;
    const REMAINING: &str = "x-ratelimit-remaining";
    let cases: [(&str, Fields, Option<&str>); 11] = [
        (
            "ietf",
            &[("ratelimit", r#""a";r=0"#), ("ratelimit", ""), ("ratelimit", r#""b";r=1"#)],
            Some(r#"ratelimit: "a";r=0, "b";r=1, "default";r=4;t=60"#),
        ),
        (
            "ietf",
            &[("ratelimit", r#""default";r=0"#)],
            Some(r#"ratelimit: "default";r=0, "default-2";r=4;t=60"#),
        ),
        (
            "ietf",
            &[("ratelimit", "limit=9, remaining=4, reset=5"), ("ratelimit-policy", "9;w=5")],
            None,
        ),
        ("ietf", &[("ratelimit", "limit=9, remaining=5, reset=5")], Some(OURS)),
        ("ietf", &[("ratelimit-policy", "100 per hour")], Some(OURS)),
        ("ietf", &[(":status", "429"), ("ratelimit", "slow down!")], None),
        ("envoy", &[(REMAINING, "0")], None),
        ("envoy", &[(REMAINING, "90, 3.0")], None),
        ("spring", &[(":status", "429")], None),
        ("spring", &[(":status", "429"), (REMAINING, "90")], None),
        ("spring", &[(REMAINING, "90")], Some("x-ratelimit-remaining: 4")),
    ];
    for (dialect, theirs, expected) in cases {
        let config =
            json!({"client": {"rate": "1/min", "burst": 5}, "response": {"dialect": dialect}});
        let told = added(&Proxy::new(1, config), theirs);
        assert!(
            expected.map_or(told.is_empty(), |line| told.contains(&line.into())),
            "{theirs:?}: {told:?}"
        );
    }
}

#[test]
fn the_largest_quota_is_told_in_numbers_that_parse() {
    let proxy = Proxy::new(1, json!({"client": {"rate": 1e-9, "burst": 1e12}}));
    assert_eq!(
        added(&proxy, &[])[0],
        r#"ratelimit-policy: "default";q=1000000000000;w=999999999999999"#
    );
}
