//! Entries of `limits`, which apply on top of a client's quota.

use crate::config::Config;
use crate::testing::{ANN, BOB, ID, Proxy, for_all, header, keyed, test};
use proptest::collection::vec;
use serde_json::{Value, json};
use std::collections::HashMap;

const ORG: &str = "x-org";

fn of<'a>(org: &'a str, user: &'a str) -> [(&'a str, &'a str); 2] {
    [(ORG, org), (ID, user)]
}

fn by_org(rate: &str) -> Value {
    json!({"name": "org", "key": [{"header": ORG}], "rate": rate})
}

fn violated(proxy: &Proxy, fields: &[(&str, &str)]) -> Value {
    serde_json::from_slice::<Value>(&proxy.rejection(fields).body).unwrap()["violated-policies"]
        .take()
}

#[test]
fn a_request_is_admitted_exactly_if_every_limit_has_room() {
    let request = (0..2usize, 0..4usize, 0..2usize);
    for_all(200, ([1..9u32, 1..15, 1..20], vec(request, 1..60)), |(sizes, requests)| {
        let [user, org, all] = sizes.map(|size| format!("{size}/day"));
        let exports = json!({"name": "exports", "match": {"path": "/export"}, "key": "everyone", "rate": all});
        let limits = json!([by_org(&org), exports]);
        let proxy = Proxy::new(3, json!({"client": {"rate": user}, "limits": limits}));
        let mut used = HashMap::new();
        for (org, user, exports) in requests {
            let (org, user) = (["acme", "zenith"][org], ["a", "b", "c", "d"][user]);
            let buckets = &[(user, sizes[0]), (org, sizes[1]), ("all", sizes[2])][..2 + exports];
            let room = buckets.iter().all(|(key, size)| used.get(key).unwrap_or(&0) < size);
            let path = ["/", "/export"][exports];
            assert_eq!(proxy.admits(&[(ORG, org), (ID, user), (":path", path)]), room);
            buckets.iter().for_each(|(key, _)| *used.entry(*key).or_default() += u32::from(room));
        }
    });
}

#[test]
fn a_refused_request_writes_nothing_whichever_limit_refuses_it() {
    let user = json!({"name": "user", "rate": "1/day"});
    for limits in [json!([by_org("9/day"), user]), json!([user, by_org("9/day")])] {
        let proxy = Proxy::new(1, json!({"client": {"rate": "9/day"}, "limits": limits}));
        assert!(proxy.admits(&of("acme", "ann")));
        let before = proxy.host.data.borrow().clone();
        assert_eq!(violated(&proxy, &of("acme", "ann")), json!(["user"]));
        assert!(*proxy.host.data.borrow() == before);
    }
}

#[test]
fn a_request_that_loses_the_race_for_a_last_token_is_refunded() {
    let config = json!({"client": {"rate": "2/day"}, "limits": [by_org("1/day")]});
    let proxy = std::rc::Rc::new(Proxy::new(2, config));
    assert!((0..2).all(|worker| proxy.admits_on(worker, &of(["a", "b"][worker], "cat"))));
    let rival = proxy.clone();
    let race = move || assert!(rival.admits_on(1, &of("acme", "bob")));
    proxy.host.before_set.borrow_mut().push(Box::new(race));
    assert!(!proxy.admits_on(0, &of("acme", "ann")));
    assert_eq!(["x", "y", "z"].map(|org| proxy.admits(&of(org, "ann"))), [true, true, false]);
}

#[test]
fn whichever_swap_is_lost_each_request_is_charged_once_or_not_at_all() {
    let request = of("acme", "ann");
    for_all(100, ([1..4usize, 1..4, 1..4], 0..2usize), |(sizes, earlier_swaps)| {
        let [own, user, org] = sizes.map(|size| format!("{size}/day"));
        let limits = json!([by_org(&org), {"name": "user", "rate": user}]);
        let config = json!({"client": {"rate": own}, "limits": limits});
        let proxy = std::rc::Rc::new(Proxy::new(2, config));
        // A worker's first request makes swaps of its own.
        assert!(
            [(0, "x"), (1, "y")].iter().all(|(worker, it)| proxy.admits_on(*worker, &of(it, it)))
        );
        let (rival, won) = (proxy.clone(), std::rc::Rc::new(std::cell::Cell::new(false)));
        let noted = won.clone();
        let mut hooks = proxy.host.before_set.borrow_mut();
        hooks.push(Box::new(move || noted.set(rival.admits_on(1, &request))));
        (0..earlier_swaps).for_each(|_| hooks.push(Box::new(|| {})));
        drop(hooks);
        let raced = usize::from(proxy.admits_on(0, &request)) + usize::from(won.get());
        let least = sizes.into_iter().min().unwrap();
        assert_eq!(raced + proxy.burst(9, &request), least);
        let elsewhere = (0..9).filter(|org| proxy.admits(&of(&org.to_string(), "ann"))).count();
        assert_eq!(least + elsewhere, sizes[0].min(sizes[1]));
    });
}

#[test]
fn a_refusal_names_every_limit_without_room_and_waits_for_the_slowest() {
    let config = json!({"client": {"rate": "1/min"}, "limits": [by_org("1/h")]});
    let proxy = Proxy::new(1, config);
    assert!(proxy.admits(&of("acme", "ann")));
    assert_eq!(violated(&proxy, &of("acme", "ann")), json!(["default", "org"]));
    let reply = proxy.rejection(&of("acme", "ann"));
    assert_eq!(header(&reply, "ratelimit"), Some(r#""default";r=0;t=60, "org";r=0;t=3600"#));
    assert!(header(&reply, "retry-after").unwrap().parse::<u32>().unwrap() >= 3600);
}

#[test]
fn the_ceiling_refunds_every_limit_it_refuses() {
    let config = json!({"ceiling": {"rate": 1}, "limits": [by_org("3/day")]});
    let proxy = Proxy::new(1, config);
    let seconds = [(); 4].map(|()| {
        proxy.run(2.0);
        proxy.burst(9, &of("acme", "ann"))
    });
    assert_eq!(seconds, [1, 1, 1, 0]);
}

#[test]
fn a_request_without_a_limits_key_follows_client_missing() {
    for (missing, admitted) in [("anonymous", [2, 0]), ("deny", [0, 0]), ("allow", [9, 9])] {
        let config = json!({"client": {"missing": missing}, "limits": [by_org("2/day")]});
        let proxy = Proxy::new(1, config);
        assert_eq!([ANN, BOB].map(|client| proxy.burst(9, client)), admitted, "{missing}");
        let preflight =
            [(":method", "OPTIONS"), ("origin", "a"), ("access-control-request-method", "GET")];
        assert_eq!(proxy.burst(9, &preflight), 9);
    }
}

#[test]
fn a_limit_takes_its_own_cost_or_else_the_rules() {
    let rule = |path: &str, cost| json!({"name": path[1..], "match": {"path": path}, "cost": cost});
    let calls = json!({"name": "calls", "rate": "7/day", "cost": 1});
    let config =
        json!({"rules": [rule("/dear", 3), rule("/free", 0)], "limits": [by_org("6/day"), calls]});
    let proxy = Proxy::new(1, config);
    let spend = |path| proxy.burst(9, &[(ORG, "acme"), (ID, "ann"), (":path", path)]);
    assert_eq!(["/dear", "/", "/free"].map(spend), [2, 0, 5]);
    assert_eq!(proxy.host.sum("rule.free.decision.admitted"), 5);
}

#[test]
fn no_spelling_of_a_path_escapes_a_limit_or_its_key() {
    for template in ["/orgs/{org}/**", "/**"] {
        let matches = json!({"path": "/orgs/*/export"});
        let limit =
            json!({"name": "a", "match": matches, "key": [{"path": template}], "rate": "1/day"});
        let proxy = Proxy::new(1, json!({"limits": [limit]}));
        assert!(["/orgs/a/export", "/orgs/b/export"].iter().all(|p| proxy.admits(&[(":path", p)])));
        for path in [
            "/orgs/a/export?n=1",
            "/orgs/A/export/",
            "/orgs/%61/export",
            "//orgs/a;x/export",
            "/orgs/c/../a/export",
        ] {
            assert!(!proxy.admits(&[(":path", path)]), "{template}: {path}");
        }
    }
}

#[test]
fn mistakes_are_refused_with_their_field() {
    let limit = |mut limit: Value| {
        (limit["name"], limit["rate"]) = (json!("a"), json!(5));
        json!({"limits": [limit]})
    };
    let with = |mut config: Value, field: &str, value| {
        config[field] = value;
        config
    };
    let everyone = || limit(json!({"key": "everyone"}));
    let cost = |cost| limit(json!({"cost": cost}));
    for (config, error) in [
        (cost(json!({"estimate": 5})), "limits[0].cost: needs `from` or `only_status`"),
        (cost(json!({"from": "llm-usage"})), "limits[0].cost.from: unknown variant `llm-usage`"),
        (cost(json!({"from": {}})), "limits[0].cost.from: must have exactly one"),
        (cost(json!({"from": {"json_pointer": "a.b"}})), "limits[0].cost.from.json_pointer: must"),
        (cost(json!({"from": "llm_usage", "estimate": 6})), "limits[0].cost.estimate: must be"),
        (cost(json!({"only_status": []})), "limits[0].cost.only_status: must list"),
        (limit(json!({"cost": 6})), "limits[0].cost: must be from 0 to 5"),
        (limit(json!({"key": "all"})), "limits[0].key: invalid value"),
        (limit(json!({"key": []})), "limits[0].key: invalid length"),
        (limit(json!({"key": [{"path": "users"}]})), "limits[0].key[0].path: starts with"),
        (limit(json!({"key": [{"metadata": "user"}]})), "limits[0].key[0].metadata: must list"),
        (limit(json!({"plans": {"pro": {}}})), "limits[0].plans: needs `plans.from`"),
        (json!({"limits": [{"name": "a"}]}), "limits[0]: needs `rate`"),
        (with(everyone(), "rules", json!([{"name": "a"}])), "limits[0].name: must differ"),
        (with(everyone(), "overrides", json!([{"key": "k", "limit": "a"}])), "overrides[0].limit"),
        (with(everyone(), "overrides", json!([{"key": "k", "limit": "b"}])), "overrides[0].limit"),
        (
            with(limit(json!({})), "overrides", json!([{"key": "k", "limit": "a", "weight": 2}])),
            "overrides[0].weight: belongs to a client",
        ),
    ] {
        let said = Config::parse(keyed(config).to_string().as_bytes()).unwrap_err().to_string();
        assert!(said.starts_with(error), "{said}");
    }
}

#[test]
fn the_largest_config_keeps_every_count_of_a_client() {
    let limit = |index| {
        let last = if index == 99 { "3/year" } else { "90/year" };
        json!({"name": format!("l{index}"), "rate": "90/h", "windows": ["90/day", "90/week", "90/month", last], "max_in_flight": 2})
    };
    let proxy = Proxy::new(1, json!({"limits": Vec::from_iter((0..100).map(limit))}));
    let open = [(); 3].map(|()| proxy.open(ANN));
    assert_eq!(open.each_ref().map(|sent| sent.admitted()), [true, true, false]);
    open.iter().for_each(|sent| proxy.hang_up(sent));
    assert_eq!(proxy.burst(5, ANN), 1);
}
