use super::*;
use crate::testing::MemoryHost;
use crate::testing::test;
use serde_json::{Value, json};

/// A reader of some clusters, asking once a simulated second.
#[derive(Default)]
struct Rig {
    host: MemoryHost,
    reader: StatsReader,
    config: UpstreamStats,
    clusters: Vec<String>,
    now: Seconds,
    /// What `/clusters` answers.
    described: String,
}

impl Rig {
    fn watching(cluster: &str) -> Self {
        Self { clusters: vec![cluster.into()], ..Self::default() }
    }

    /// One tick; the token and decoded path of the call it started.
    fn tick(&mut self) -> Option<(u32, String)> {
        self.now += seconds(0.125);
        let token = self.host.calls.borrow().len();
        let names: Vec<&str> = self.clusters.iter().map(String::as_str).collect();
        (self.reader).poll(&self.host, self.now, &self.config, seconds(1.0), &names);
        let path = self.host.calls.borrow().get(token)?.path.clone();
        let path = percent_encoding::percent_decode_str(&path).decode_utf8_lossy();
        Some((token as u32, path.into()))
    }

    fn next_stats_call(&mut self) -> (u32, String) {
        for _ in 0..1000 {
            match self.tick() {
                Some((token, path)) if path.starts_with("/stats") => return (token, path),
                Some((token, _)) => {
                    let body = self.described.as_bytes();
                    self.reader.reply(self.now, token, Some(200), body);
                }
                None => {}
            }
        }
        panic!("the reader stopped asking");
    }

    fn answer(&mut self, status: Option<u16>, body: &str) {
        let (token, _) = self.next_stats_call();
        assert!(self.reader.reply(self.now, token, status, body.as_bytes()));
    }

    fn read(&mut self, stats: Vec<Value>) -> Option<Reading> {
        self.answer(Some(200), &json!({ "stats": stats }).to_string());
        self.reader.take(&self.clusters[0])
    }
}

fn stats(cluster: &str, values: &[(&str, u64)]) -> Vec<Value> {
    let stat = |(stat, value): &(&str, u64)| json!({"name": format!("cluster.{cluster}.upstream_{stat}"), "value": value});
    values.iter().map(stat).collect()
}

fn window(uptime: u64, p95: Option<f64>) -> Vec<Value> {
    let values = [Some(1.0), p95].map(|ms| json!({"cumulative": 7, "interval": ms}));
    let histogram = json!({"name": "cluster.api.upstream_rq_time", "values": values});
    vec![
        json!({"name": "server.uptime", "value": uptime}),
        json!({"histograms": {"supported_quantiles": [50, 95], "computed_quantiles": [histogram]}}),
    ]
}

#[test]
fn counts_each_failure_once_from_the_first_sample_on() {
    let mut rig = Rig::watching("api");
    let first = rig.read(stats("api", &[("rq_completed", 900), ("rq_5xx", 800)]));
    assert_eq!(first, Some(Reading::default()));
    let later =
        [("rq_completed", 1000), ("rq_5xx", 810), ("rq_timeout", 3), ("rq_pending_overflow", 2)];
    let expected = Reading { span: seconds(1.0), completed: 100, failed: 10, ..Reading::default() };
    assert_eq!(rig.read(stats("api", &later)), Some(expected));
    assert_eq!(rig.reader.take("api"), None);
}

#[test]
fn a_counter_reset_counts_from_zero_and_a_gap_counts_nothing() {
    let mut rig = Rig::watching("api");
    let completed = |rig: &mut Rig, n| rig.read(stats("api", &[("rq_completed", n)])).unwrap();
    completed(&mut rig, 5000);
    assert_eq!(completed(&mut rig, 7).completed, 7);
    rig.answer(Some(503), "");
    assert_eq!(completed(&mut rig, 9000).completed, 0);
}

#[test]
fn a_flush_window_is_reported_once() {
    let mut rig = Rig::watching("api");
    let windows = [(5, Some(250.0)), (5, Some(250.0)), (10, Some(250.0)), (15, None)];
    let seen = windows.map(|(uptime, p95)| rig.read(window(uptime, p95)).unwrap().p95);
    assert_eq!(seen, [Some(seconds(0.25)), None, Some(seconds(0.25)), None]);
}

#[test]
fn finds_istio_and_sanitised_names() {
    for (cluster, in_stats) in [
        ("inbound|8080||", "inbound|8080||;"),
        ("inbound|8080||", "inbound|8080||"),
        ("outbound|80||a.b.svc", "outbound|80||a.b.svc;"),
        ("api:8080", "api_8080"),
        ("dns://api:/a", "dns_api_a"),
    ] {
        let mut rig = Rig::watching(cluster);
        assert!(rig.read(stats(in_stats, &[("rq_active", 1)])).is_some());
        assert_eq!(rig.reader.problem(), None);
    }
    let (_, path) = Rig::watching("in|80||a.b").next_stats_call();
    assert!(path.contains(r"(in\|80\|\|a\.b);?"), "{path}");
}

#[test]
fn follows_an_alternative_stat_name() {
    let mut rig = Rig::watching("api");
    rig.described = "api::observability_name::shop\n".into();
    assert_eq!(rig.read(Vec::new()), None);
    assert!(rig.reader.problem().unwrap().contains("stats matcher"));
    assert!(rig.read(stats("shop", &[("rq_active", 1)])).is_some());
}

#[test]
fn saturation_uses_concurrency_or_the_tightest_real_limit() {
    let none = u32::MAX;
    for (concurrency, [connections, requests, pending], http1, expected) in [
        (Some(20), [10, 10, 10], 1, Some(0.5)),
        (None, [10, 100, 100], 1, Some(1.0)),
        (None, [10, 100, 100], 0, Some(0.1)),
        (None, [none, none, 4], 1, Some(0.5)),
        (None, [none, none, none], 1, None),
    ] {
        let mut rig = Rig::watching("api");
        rig.config.concurrency = concurrency;
        rig.described = format!(
            "api::default_priority::max_connections::{connections}\n\
             api::default_priority::max_pending_requests::{pending}\n\
             api::default_priority::max_requests::{requests}\n\
             api::high_priority::max_requests::1\n"
        );
        let load = [("rq_active", 8), ("rq_pending_active", 2), ("cx_http1_total", http1)];
        rig.read(stats("api", &load));
        assert_eq!(rig.read(stats("api", &load)).unwrap().saturation, expected);
    }
}

#[test]
fn says_what_is_wrong_and_recovers() {
    let mut rig = Rig::watching("api");
    for (status, body, problem) in [
        (None, "", "did not answer"),
        (Some(503), "", "refused"),
        (Some(404), "", "404"),
        (Some(200), "<html>", "not Envoy's stats"),
        (Some(200), "{}", "not Envoy's stats"),
    ] {
        rig.answer(status, body);
        assert!(rig.reader.problem().unwrap().contains(problem));
        assert_eq!(rig.reader.take("api"), None);
        rig.read(stats("api", &[("rq_active", 0)]));
        assert_eq!(rig.reader.problem(), None);
    }
}

#[test]
fn a_lost_call_is_given_up_and_its_late_reply_ignored() {
    let mut rig = Rig::watching("api");
    let (lost, _) = rig.next_stats_call();
    rig.next_stats_call();
    assert!(rig.now > LOST_AFTER && rig.reader.problem().is_some());
    assert!(!rig.reader.reply(rig.now, lost, Some(200), b""));
}

#[test]
fn a_slow_admin_port_is_kept_under_five_percent_busy() {
    let mut rig = Rig::watching("api");
    let mut busy = 0.0;
    while rig.now < seconds(600.0) {
        if let Some((token, _)) = rig.tick() {
            busy += 0.25;
            rig.now += seconds(0.25);
            (rig.reader).reply(rig.now, token, Some(200), br#"{"stats":[]}"#);
        }
    }
    assert!((0.04..0.051).contains(&(busy / rig.now.0)), "{busy}");
}

#[test]
fn asks_nothing_for_no_clusters_and_briefly_for_many() {
    let mut rig = Rig::default();
    assert!((0..100).all(|_| rig.tick().is_none()));
    rig.clusters = (0..1000).map(|n| format!("outbound|80||s{n}")).collect();
    assert!(rig.next_stats_call().1.len() < 300);
    let reading = rig.read(stats("outbound|80||s0;", &[("rq_active", 0)]));
    assert!(reading.is_some());
}
