//! Costs that only the response tells.

use crate::testing::{ANN, BOB, Fields, ID, Proxy, Sent, for_all, header, test};
use proptest::collection::vec;
use serde_json::{Value, json};

const SIZE: u32 = 10_000;
const WORD: &str = "data: {\"choices\":[{\"delta\":{\"content\":\"word\"}}]}\n\n";

fn limit(cost: Value) -> Value {
    json!({"name": "spend", "windows": [format!("{SIZE}/day")], "cost": cost})
}

fn charging(cost: Value) -> Proxy {
    Proxy::new(2, json!({"limits": [limit(cost)]}))
}

fn by_header() -> Value {
    json!({"from": {"header": "X-Cost"}, "estimate": 500})
}

fn by_usage() -> Value {
    json!({"from": "llm_usage", "estimate": 500})
}

fn usage(prompt: u32, output: u32) -> String {
    format!(
        "data: {}\n\n",
        json!({"usage": {"prompt_tokens": prompt, "completion_tokens": output}})
    )
}

/// What Ann has been charged, as a request that is refunded is told.
fn spent(proxy: &Proxy) -> u32 {
    let told = proxy.answer(&proxy.open(ANN), &[(":status", "503")]);
    SIZE - told[1].1.split([';', '=']).nth(2).unwrap().parse::<u32>().unwrap()
}

fn settled(proxy: &Proxy, basis: &str) -> [u64; 2] {
    let sum = |what| proxy.host.sum(&format!("rule.spend.basis.{basis}.cost_{what}"));
    ["settlements", "tokens"].map(sum)
}

fn costs(proxy: &Proxy, client: Fields, cost: &str) -> bool {
    let sent = proxy.open(client);
    proxy.answer(&sent, &[("x-cost", cost)]);
    sent.admitted()
}

fn begin(proxy: &Proxy, fields: Fields, body: &str) -> Sent {
    let sent = proxy.open(ANN);
    proxy.respond(&sent, fields);
    proxy.body(&sent, body.as_bytes());
    sent
}

fn finish(proxy: &Proxy, sent: &Sent) {
    proxy.trailers(sent, &[]);
    proxy.hang_up(sent);
}

fn at_once(proxy: &Proxy, client: Fields) -> usize {
    let sent = Vec::from_iter((0..200).map(|_| proxy.open(client)));
    sent.iter().for_each(|sent| _ = proxy.answer(sent, &[(":status", "503")]));
    sent.iter().filter(|sent| sent.admitted()).count()
}

#[test]
fn each_client_reserves_the_estimate_and_then_its_own_usual_cost() {
    let proxy = charging(by_header());
    assert_eq!(at_once(&proxy, ANN), 20);
    assert!(costs(&proxy, ANN, "2000"));
    assert_eq!([ANN, BOB].map(|client| at_once(&proxy, client)), [4, 20]);
    proxy.skip(601.0);
    assert_eq!(at_once(&proxy, ANN), 16);
    assert_eq!(at_once(&charging(json!({"from": "llm_usage"})), ANN), 100);
}

#[test]
fn in_any_order_a_client_ends_up_charged_what_its_responses_said() {
    for_all(100, vec((0..400u32, 0..8usize), 1..20), |requests| {
        let (proxy, mut open) = (charging(by_header()), Vec::new());
        for (cost, pick) in &requests {
            open.push((proxy.open(ANN), cost.to_string()));
            if *pick < open.len() {
                let (sent, cost) = open.swap_remove(*pick);
                proxy.answer(&sent, &[("x-cost", &cost)]);
            }
        }
        for (sent, cost) in open {
            proxy.respond(&sent, &[]);
            proxy.trailers(&sent, &[("x-cost", &cost)]);
        }
        let total: u32 = requests.iter().map(|request| request.0).sum();
        assert_eq!(settled(&proxy, "reported"), [requests.len() as u64, total.into()]);
        assert_eq!(spent(&proxy), total);
    });
}

#[test]
fn an_overdraft_is_repaid_and_an_absurd_one_is_bounded() {
    let wait_after = |cost: Value, stated| {
        let proxy =
            Proxy::new(1, json!({"limits": [{"name": "spend", "rate": "1000/min", "cost": cost}]}));
        assert!(costs(&proxy, ANN, stated));
        let told = header(&proxy.rejection(ANN), "ratelimit").unwrap().to_owned();
        let wait: u32 = told.rsplit('=').next().unwrap().parse().unwrap();
        proxy.skip(f64::from(wait) + 0.001);
        assert!(costs(&proxy, ANN, "1"));
        (wait, settled(&proxy, "bounded")[0])
    };
    // Its next request reserves a whole bucket, and after an absurd cost still half of one.
    assert_eq!(wait_after(by_header(), "3000"), (180, 0));
    assert_eq!(wait_after(by_header(), "1e300"), (630, 1));
    assert_eq!(wait_after(json!({"from": {"header": "x-cost"}, "max": 1490}), "3000"), (30, 1));
}

#[test]
fn responses_that_cost_nothing_do_not_open_a_spent_quota() {
    let proxy = charging(json!({"from": {"header": "x-cost"}, "estimate": 0}));
    let dear = proxy.open(ANN);
    assert!(costs(&proxy, ANN, "0"));
    proxy.answer(&dear, &[("x-cost", "10000")]);
    assert!(!costs(&proxy, ANN, "0"));
}

#[test]
fn what_the_upstream_failed_or_declined_is_refunded() {
    let proxy = charging(by_header());
    for fields in [&[(":status", "500"), ("x-cost", "9")][..], &[(":status", "429")]] {
        proxy.answer(&proxy.open(ANN), fields);
    }
    let call = proxy.open(&[(ID, "ann"), ("content-type", "application/grpc")]);
    proxy.respond(&call, &[]);
    proxy.trailers(&call, &[("grpc-status", "14")]);
    let reset = begin(&proxy, &[], "half");
    proxy.set_property("response/code_details", "upstream_reset_after_response_started");
    proxy.hang_up(&reset);
    assert_eq!(settled(&proxy, "refunded"), [4, 0]);
    proxy.answer(&proxy.open(ANN), &[(":status", "400"), ("x-cost", "9")]);
    assert_eq!(spent(&proxy), 9);

    let proxy = charging(by_usage());
    finish(&proxy, &begin(&proxy, &[], "data: {\"error\":{\"type\":\"overloaded_error\"}}\n\n"));
    assert_eq!(spent(&proxy), 0);
}

#[test]
fn no_way_of_hiding_the_cost_is_free() {
    let charged = |basis, act: &dyn Fn(&Proxy)| {
        let proxy = charging(by_usage());
        act(&proxy);
        assert_eq!(settled(&proxy, basis), [1, spent(&proxy).into()], "{basis}");
        spent(&proxy)
    };
    let words = WORD.repeat(70);
    assert_eq!(charged("aborted", &|proxy| proxy.hang_up(&proxy.open(ANN))), 500);
    assert_eq!(charged("aborted", &|proxy| proxy.hang_up(&begin(proxy, &[], &words))), 70);
    assert_eq!(charged("silent", &|proxy| finish(proxy, &begin(proxy, &[], &words))), 70);
    assert_eq!(charged("silent", &|proxy| finish(proxy, &begin(proxy, &[], "{}"))), 500);
    let zipped = |proxy: &Proxy| begin(proxy, &[("content-encoding", "br")], &usage(1, 1));
    assert_eq!(charged("compressed", &|proxy| finish(proxy, &zipped(proxy))), 500);
    let timed_out = |proxy: &Proxy| {
        proxy.set_property("response/code_details", "response_timeout");
        proxy.hang_up(&begin(proxy, &[], &words));
    };
    assert_eq!(charged("aborted", &timed_out), 70);
    let started =
        format!("data: {}\n\n{words}", json!({"message": {"usage": {"input_tokens": 900}}}));
    assert_eq!(charged("aborted", &|proxy| proxy.hang_up(&begin(proxy, &[], &started))), 970);
    let long_prompt = |proxy: &Proxy| {
        let sent = proxy.begin_upload(0, ANN);
        proxy.upload(&sent, json!({"input": "word".repeat(3000)}).to_string().as_bytes());
        proxy.hang_up(&sent);
    };
    assert_eq!(charged("aborted", &long_prompt), 3000);
    let after_last =
        |proxy: &Proxy| proxy.hang_up(&begin(proxy, &[], &(words.clone() + &usage(5, 80))));
    assert_eq!(charged("reported", &after_last), 85);
}

#[test]
fn an_aborted_stream_is_priced_as_the_clients_finished_ones_were() {
    let proxy = charging(by_usage());
    finish(&proxy, &begin(&proxy, &[], &(WORD.repeat(100) + &usage(40, 300))));
    proxy.hang_up(&begin(&proxy, &[], &WORD.repeat(50)));
    assert_eq!(settled(&proxy, "aborted"), [1, 40 + 150]);
}

#[test]
fn a_running_stream_holds_more_as_it_grows() {
    let proxy = charging(by_usage());
    let sent = begin(&proxy, &[], &WORD.repeat(3000));
    proxy.run(0.1);
    assert_eq!(spent(&proxy), 3000);
    proxy.body(&sent, usage(0, 2900).as_bytes());
    finish(&proxy, &sent);
    assert_eq!(spent(&proxy), 2900);
}

#[test]
fn a_new_period_gives_back_nothing_that_the_last_was_charged() {
    for (cost, expected) in [("100", 700), ("800", 1000)] {
        let proxy = charging(by_header());
        let early = proxy.open(ANN);
        proxy.skip(86_400.0);
        assert!(costs(&proxy, ANN, "700"));
        proxy.answer(&early, &[("x-cost", cost)]);
        assert_eq!(spent(&proxy), expected);
    }
}

#[test]
fn the_next_period_pays_for_an_overshoot_and_the_wait_says_so() {
    for (cost, days, expected) in [("10100", 1.0, 100), ("10100", 2.0, 0), ("1e9", 1.0, 0)] {
        let proxy = charging(by_header());
        assert!(costs(&proxy, ANN, cost));
        proxy.skip(days * 86_400.0);
        assert_eq!([spent(&proxy), spent(&proxy)], [expected; 2]);
    }
    let mut short = limit(by_header());
    short["windows"] = json!(["1000/min"]);
    // After a real overshoot the client's usual cost no longer fits beside what is carried.
    for (cost, periods) in [("1e9", 1.0), ("1200", 2.0)] {
        let proxy = Proxy::new(1, json!({"limits": [short]}));
        proxy.skip(20.0);
        assert!(costs(&proxy, ANN, cost));
        let wait: f64 = header(&proxy.rejection(ANN), "retry-after").unwrap().parse().unwrap();
        assert_eq!((wait / 60.0).floor(), periods, "{wait}");
        proxy.skip(periods * 60.0 - 1.0);
        assert!(!proxy.admits(ANN));
        proxy.skip(1.0);
        assert!(proxy.admits(ANN));
    }
}

#[test]
fn only_listed_statuses_count_and_guesses_in_flight_count_too() {
    let guesses = json!({"name": "guesses", "rate": "5/15min", "cost": {"only_status": [401]}});
    let proxy = Proxy::new(2, json!({"limits": [guesses]}));
    assert_eq!([proxy.burst(30, ANN), at_once(&proxy, ANN)], [30, 5]);
    proxy.hang_up(&proxy.open(ANN));
    let guess = || {
        let sent = proxy.open(ANN);
        proxy.answer(&sent, &[(":status", "401")]);
        sent.admitted()
    };
    assert_eq!((0..30).filter(|_| guess()).count(), 4);
    assert!(!proxy.admits(ANN));
}

#[test]
fn one_response_settles_every_limit_in_its_own_way() {
    let named = |name: &str, cost| json!({"name": name, "rate": "1000/day", "cost": cost});
    let mut trial = named("trial", by_usage());
    trial["shadow"] = json!(true);
    let limits = [
        named("tokens", by_usage()),
        named("bytes", json!({"from": "response_bytes"})),
        named("points", json!({"from": {"json_pointer": "/extensions/cost"}})),
        trial,
    ];
    let proxy = Proxy::new(1, json!({"limits": limits}));
    let body = r#"{"usage":{"total_tokens":70},"extensions":{"cost":12}}"#;
    finish(&proxy, &begin(&proxy, &[("content-length", "54")], body));
    let tokens = |name| proxy.host.sum(&format!("rule.{name}.basis.reported.cost_tokens"));
    assert_eq!(["tokens", "bytes", "points", "trial"].map(tokens), [70, 54, 12, 70]);
}

#[test]
fn a_request_that_never_leaves_the_queue_costs_nothing() {
    let queue = json!({"max_wait": "2s"});
    let config = json!({"limits": [limit(by_header())], "ceiling": {"rate": 1}, "queue": queue});
    let proxy = Proxy::new(1, config);
    assert!(costs(&proxy, ANN, "30"));
    let (served, gone) = (proxy.open(ANN), proxy.open(ANN));
    proxy.hang_up(&gone);
    proxy.run(3.0);
    proxy.answer(&served, &[("x-cost", "40")]);
    assert_eq!(spent(&proxy), 70);
}

#[test]
fn a_tick_between_the_legs_of_a_redirect_settles_nothing() {
    let proxy = charging(by_header());
    proxy.set_property("response/code_details", "internal_redirect");
    proxy.set_property("filter_state/num_internal_redirects", "1");
    proxy.hang_up(&proxy.open_on(0, ANN));
    proxy.run(0.1);
    let second = proxy.open_on(0, &[(ID, "ann"), ("x-envoy-original-url", "http://a.test/")]);
    proxy.answer(&second, &[("x-cost", "30")]);
    assert_eq!(spent(&proxy), 30);
}
