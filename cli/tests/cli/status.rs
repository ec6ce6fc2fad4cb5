use crate::{assert_says, run, tidegate};
use tidegate::request::digest::Secret;
use tidegate::runtime::status::*;

#[test]
fn shows_the_view_with_unknowns_named_and_keys_kept_as_text() {
    let upstream = UpstreamStatus {
        cluster: "api".into(),
        unrelieved: Some("no_effect".into()),
        ceiling: Some(412.345),
        signals: SignalsStatus { latency_p95: Some(0.4123), ..Default::default() },
        changes: vec![ChangeStatus {
            ago: 90.0,
            from: None,
            to: Some(412.345),
            reason: "p95 412ms".into(),
        }],
        ..Default::default()
    };
    let client = ClientStatus { key: Some("ann\u{1b}[2J\nbob".into()), ..Default::default() };
    let limiter = LimiterStatus {
        fleet: Some(FleetStatus {
            replicas: 3,
            problem: Some("it is read-only".into()),
            cap: Some(200.0),
            ..Default::default()
        }),
        upstreams: vec![upstream],
        endpoints: vec![EndpointStatus {
            template: "GET /a/*".into(),
            bounded: true,
            in_flight: 7.5,
            ..Default::default()
        }],
        heaviest: vec![client],
        ..Default::default()
    };
    let view = Status { limiters: vec![limiter], ..Default::default() };
    let said = run(&mut tidegate(&["status", "-"]), serde_json::to_vec(&view).unwrap()).unwrap();
    assert_says(
        &said,
        &[
            "Fleet of 3: never synced",
            "(it is read-only)",
            "ceiling at 200/s",
            "Upstream api stays over a target, and nothing is held back: no_effect.",
            "GET /a/*  -         yes      7.5",
            "412/s",
            "412ms  unknown",
            "1m 30s ago  api",
            r"ann\u{1b}[2J\nbob",
        ],
    );
    assert!(!said.contains("MOST REJECTED"));
}

#[test]
fn another_page_is_not_taken_for_the_view() {
    let error = run(&mut tidegate(&["status", "-"]), "<html>").unwrap_err();
    assert_says(&error, &["not Tidegate's status view"]);
}

#[test]
fn digest_matches_the_module_and_needs_its_secret() {
    let expected = format!("{}\n", Secret::new(b"s3").digest(b"ann"));
    for (key, input) in [("ann", ""), ("-", "\u{feff}ann\r\n")] {
        let said = run(tidegate(&["digest", key]).env("TIDEGATE_SECRET", "s3\n"), input);
        assert_eq!(said, Ok(expected.clone()));
    }
    let error = run(&mut tidegate(&["digest", "ann"]), "").unwrap_err();
    assert_says(&error, &["set TIDEGATE_SECRET"]);
}

#[test]
fn no_error_prints_a_password_or_a_key() {
    // It hangs up on whoever connects.
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let server = listener.local_addr().unwrap().to_string();
    std::thread::spawn(move || listener.incoming().for_each(drop));
    let error = |args: &[&str]| run(&mut tidegate(args), "").unwrap_err();
    for url in [
        "http://ann:hunter@SERVER",
        "SERVER/?token=hunter",
        "https://ann:hunter@SERVER",
        "http://SERVER/hunter@SERVER",
        "http://ann:hunter 2@SERVER",
    ] {
        let said = error(&["status", &url.replace("SERVER", &server)]);
        assert!(!said.contains("hunter"), "{said}");
    }
    assert_says(&error(&["status", &format!("http://ann:hunter@{server}")]), &[&server]);
    let url = r#"{"fleet": {"cluster": "redis://:hunter@store"}}"#;
    assert!(!run(&mut tidegate(&["check", "-"]), url).unwrap_err().contains("hunter"));
    assert!(!error(&["digest", "Bearer", "--hunter"]).contains("hunter"));
}

#[test]
fn a_key_in_the_place_of_the_url_is_refused() {
    // None is a valid URL, so no name would be looked up even without the check.
    for key in ["Bearer hunter", "ann:hunter 2", "SharedKey a:hunter"] {
        for words in [["client", "block", key, "ann"], ["ceiling", key, "5", "--for=1m"]] {
            let said = run(&mut tidegate(&words), "").unwrap_err();
            assert!(said.contains("give the URL first") && !said.contains("hunter"), "{said}");
        }
    }
}
