//! Nothing that a client adds to a request gets it better terms.

use crate::admit::terms::Classifier;
use crate::config::Config;
use crate::request::Request;
use crate::request::digest::Secret;
use crate::testing::{Fields, ID, Proxy, for_all, keyed, test, with_headers};
use crate::units::Seconds;
use proptest::collection::vec;
use proptest::prelude::{Strategy, any};
use proptest::sample::select;
use serde_json::{Value, json};
use std::sync::Arc;

const KEYS: [&str; 3] = ["ann", "bob", "junk"];
const PLANS: [&str; 3] = ["free", "pro", "junk"];
const PATHS: [&str; 4] = ["/a", "/a/b", "/b/7", "/c"];
/// More than any bucket holds.
const MANY: usize = 14;

fn merge(mut object: Value, mut more: Value) -> Value {
    object.as_object_mut().unwrap().append(more.as_object_mut().unwrap());
    object
}

fn terms() -> impl Strategy<Value = Value> {
    let quota = select(vec![
        json!({}),
        json!({"rate": "2/day"}),
        json!({"rate": "12/day"}),
        json!({"rate": "1/day", "burst": 7, "windows": ["4/week"]}),
        json!({"windows": []}),
        json!({"max_in_flight": 3}),
        json!({"burst": 0}),
    ]);
    let standing =
        [json!({}), json!({"priority": "critical"}), json!({"priority": "sheddable", "weight": 3})];
    (quota, select(standing.to_vec())).prop_map(|(quota, standing)| merge(quota, standing))
}

fn rule() -> impl Strategy<Value = Value> {
    let conditions = select(vec![
        json!({"path_prefix": "/a"}),
        json!({"path": "/a/b"}),
        json!({"path": "/b/{id}"}),
        json!({"path": "/*/**", "header": {"name": "x-kind", "value": "free"}}),
        json!({"header": {"name": "x-kind", "value": "pro"}}),
    ]);
    (conditions, terms(), 0..6).prop_map(|(conditions, terms, kind)| {
        let effect = match kind {
            0 => json!({"exempt": true}),
            1 => merge(terms, json!({"cost": 2})),
            2 => merge(terms, json!({"key": [{"header": "x-tenant"}]})),
            3 => merge(terms, json!({"shadow": true})),
            _ => terms,
        };
        merge(effect, json!({"match": conditions}))
    })
}

fn config() -> impl Strategy<Value = Value> {
    (vec(terms(), 4), vec(rule(), 0..4)).prop_map(|(terms, rules)| {
        let named = |(index, rule)| merge(rule, json!({"name": format!("rule{index}")}));
        let entry = |index: usize| {
            merge(terms[index].clone(), json!({"key": KEYS[index], "source": {"header": ID}}))
        };
        keyed(json!({
            "client": {"rate": "5/day"},
            "overrides": [entry(0), entry(1)],
            "plans": {"from": [{"header": "x-plan"}], "terms": {"free": terms[2], "pro": terms[3]}},
            "rules": Vec::from_iter(rules.into_iter().enumerate().map(named)),
        }))
    })
}

#[derive(Clone, Debug)]
enum Addition {
    /// A header, and whether it goes before the others.
    Header(&'static str, &'static str, bool),
    /// What goes in place of the path's first slash.
    Spelling(&'static str),
    Preflight,
}

fn addition() -> impl Strategy<Value = Addition> {
    let repeat = |name, values: [&'static str; 3]| {
        (select(values.to_vec()), any::<bool>())
            .prop_map(move |(value, first)| Addition::Header(name, value, first))
            .boxed()
    };
    let spellings = vec![
        "//",
        "/./",
        "/a/../",
        "/a/b/../../",
        "/b/%2e%2e/",
        "/a/..;/",
        "/a%2F..%2F",
        "/b\\..\\",
    ];
    proptest::strategy::Union::new([
        repeat(ID, KEYS),
        repeat("x-tenant", KEYS),
        repeat("x-plan", PLANS),
        repeat("x-kind", PLANS),
        select(spellings).prop_map(Addition::Spelling).boxed(),
        proptest::strategy::Just(Addition::Preflight).boxed(),
    ])
}

/// The request's priority and weight; `None` if it is exempt.
fn standing(config: &Value, fields: Fields) -> Option<(crate::config::Priority, f64)> {
    let config = Arc::new(Config::parse(config.to_string().as_bytes()).unwrap());
    let (classifier, proxy) =
        (Classifier::new(config, Secret::new(b"secret"), Seconds::ZERO), Proxy::default());
    with_headers(fields, |headers| {
        let request = Request::new(headers, true, &*proxy.host);
        let class = classifier.classify(&request);
        let treatment = classifier.treat(&request, &class, Seconds::ZERO);
        (!class.exempt).then_some((treatment.priority, treatment.weight))
    })
}

#[test]
fn adding_to_a_request_never_improves_its_terms() {
    let plain = (select(&KEYS[..]), select(&PLANS[..]), select(&PLANS[..]), select(&PATHS[..]));
    for_all(
        600,
        (config(), plain, vec(addition(), 1..3)),
        |(config, (key, plan, kind, path), additions)| {
            let mut added =
                vec![(ID, key), ("x-tenant", "bob"), ("x-plan", plan), ("x-kind", kind)];
            let (plain, mut spelt) = ([&added[..], &[(":path", path)]].concat(), path.to_owned());
            for addition in additions {
                match addition {
                    Addition::Header(name, value, true) => added.insert(0, (name, value)),
                    Addition::Header(name, value, false) => added.push((name, value)),
                    Addition::Spelling(start) => spelt = spelt.replacen('/', start, 1),
                    Addition::Preflight => added.extend([
                        (":method", "OPTIONS"),
                        ("origin", "a"),
                        ("access-control-request-method", "GET"),
                    ]),
                }
            }
            added.push((":path", &spelt));

            // The requests stay in flight, so that caps count too.
            let admitted =
                |proxy: &Proxy, fields| (0..MANY).filter(|_| proxy.open(fields).admitted()).count();
            let (first, second) = (Proxy::new(1, config.clone()), Proxy::new(1, config.clone()));
            let allowed = admitted(&first, &plain);
            if allowed < MANY {
                assert_eq!(admitted(&first, &added), 0, "after the plain form was refused");
                assert!(
                    admitted(&second, &added) + admitted(&second, &plain) <= allowed,
                    "before it"
                );
            }
            if let Some(plain) = standing(&config, &plain) {
                let added = standing(&config, &added).expect("it became exempt");
                assert!(added.0 <= plain.0 && added.1 <= plain.1, "{added:?} against {plain:?}");
            }
        },
    );
}

/// What a greedy client and a modest one are admitted in 20 s under a ceiling that has room for 40 a second.
fn shares(rules: Value, greedy_adds: fn(usize) -> Option<String>) -> [usize; 2] {
    let proxy = Proxy::new(1, json!({"ceiling": {"rate": 40, "burst": 10}, "rules": rules}));
    let mut admitted = [0; 2];
    for step in 0..4000 {
        proxy.run(0.005);
        let added = greedy_adds(step);
        let added = added.iter().map(|key| (ID, key.as_str()));
        admitted[0] += proxy.burst(1, &Vec::from_iter(added.chain([(ID, "greedy")])));
        admitted[1] += proxy.burst(usize::from(step % 7 == 0), &[(ID, "modest")]);
    }
    admitted
}

#[test]
fn a_key_repeated_with_made_up_values_gets_no_larger_share() {
    let (plain, padded) = (shares(json!([]), |_| None), shares(json!([]), |n| Some(n.to_string())));
    assert!(
        padded[0] <= plain[0] + 20 && padded[1] + 20 >= plain[1],
        "{padded:?} against {plain:?}"
    );
}

#[test]
fn a_rule_in_shadow_mode_moves_no_share() {
    let trial = json!([{"name": "trial", "match": {"header": {"name": ID, "value": "modest"}}, "rate": 99, "shadow": true}]);
    assert_eq!(shares(trial, |_| None), shares(json!([]), |_| None));
}
