use crate::{assert_says, run, tidegate};

fn check(text: impl AsRef<[u8]>) -> Result<String, String> {
    run(&mut tidegate(&["check", "-"]), text)
}

const JSON: &str = r#"{
  "exempt_paths": ["/healthz"],
  "client": {"key": [{"header": "x-client-id"}], "rate": "100/min"},
  "rules": [
    {"name": "search", "match": {"path_prefix": "/search"}, "cost": 5},
    {"name": "login", "key": [{"address": {}}], "rate": 2}
  ],
  "ceiling": {"rate": 500, "min": 100}
}"#;

const YAML: &str = "\
exempt_paths: [/healthz]
client:
  key:
  - header: X-Client-Id
  rate: 100/min
rules:
- {name: search, match: {path_prefix: /search}, cost: 5}
- name: login
  key: [{address: {}}]
  rate: 2
ceiling: {rate: 500, min: 100}
";

fn indented(text: &str, spaces: usize) -> String {
    let lines = text.lines().map(|line| format!("{:spaces$}{line}\n", ""));
    lines.collect()
}

/// The config starts on line 9.
fn in_envoy(json: &str) -> String {
    let plugin = "\
resources:
- '@type': type.googleapis.com/envoy.extensions.filters.http.wasm.v3.Wasm
  config:
    failure_policy: FAIL_OPEN
    vm_config: {vm_id: tidegate}
    configuration:
      '@type': type.googleapis.com/google.protobuf.StringValue
      value: |
";
    format!("{plugin}{}", indented(json, 8))
}

/// The config starts on line 9.
fn in_wasm_plugin(yaml: &str) -> String {
    let manifests = "\
kind: Namespace
---
kind: WasmPlugin
metadata: {name: tidegate}
spec:
  url: file:///plugin.wasm
  failStrategy: FAIL_OPEN
  pluginConfig:
";
    format!("{manifests}{}", indented(yaml, 4))
}

/// The Envoy config starts on line 4.
fn in_config_map(envoy: &str) -> String {
    format!("kind: ConfigMap\ndata:\n  envoy.yaml: |\n{}", indented(envoy, 4))
}

#[test]
fn says_what_a_config_does() {
    let said = check(JSON).unwrap();
    assert_says(
        &said,
        &[
            "named by the header `x-client-id`",
            "Each client gets 100/min in bursts of up to 100.",
            "Rule `search` (path starts with /search): a request counts as 5.",
            "each client gets 2/s in bursts of up to 2, apart from its other requests",
            "starts at 500/s in bursts of up to 500, and stays at or above 100/s",
            "per replica",
        ],
    );
    assert!(!said.contains("warning"), "{said}");
}

#[test]
fn every_way_of_saving_a_config_reads_the_same() {
    let body = |said: String| said.split_once('\n').unwrap().1.to_owned();
    let expected = body(check(JSON).unwrap());
    for text in
        [JSON, YAML, &in_envoy(JSON), &in_wasm_plugin(YAML), &in_config_map(&in_envoy(JSON))]
    {
        let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        let utf16: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for saved in [text.as_bytes(), windows.as_bytes(), &utf16] {
            assert_eq!(body(check(saved).unwrap()), expected);
        }
    }
}

#[test]
fn errors_name_the_field_and_its_line_in_the_file() {
    for (old, new, error) in [
        ("cost", "costs", "rules[0].costs: unknown field `costs`; did you mean `cost`?"),
        ("search\",", "a b\",", "rules[0].name: must be 1 to 64 letters"),
    ] {
        let json = JSON.replacen(old, new, 1);
        let yaml = YAML.replacen(&old.replace('"', ""), &new.replace('"', ""), 1);
        for (text, line) in [
            (json.clone(), 5),
            (in_envoy(&json), 13),
            (in_config_map(&in_envoy(&json)), 16),
            (yaml.clone(), 7),
            (in_wasm_plugin(&yaml), 15),
        ] {
            assert_says(&check(text).unwrap_err(), &[&format!("-:{line}: {error}")]);
        }
    }
}

#[test]
fn errors_say_what_was_probably_meant() {
    for (text, error) in [
        ("exemptPaths: [/a]", "did you mean `exempt_paths`?"),
        ("rate: 5", "did you mean `ceiling.rate` or `client.rate`?"),
        ("adapt: {policy: Step}", "did you mean `step`?"),
        ("adapt: {policy: off}", r#"write "off" in quotes"#),
        ("table: {clients: 5.5}", "expected a whole number"),
        ("overrides: [{key: 1042}]", "write it in quotes"),
        ("rules: [{name: a, match: {path_prefix: /a/*}}]", "/a/* holds a `*`, which only"),
        ("adapt:", "adapt: is empty, expected an object"),
        ("{\n\u{a0}}", "line 2 has a no-break space"),
        ("client: {key: [header:\u{a0}a]}", "has a no-break space"),
        ("zzz: 1", "unknown field `zzz`, expected one of"),
        ("{\n\"shadow\": true,\n}", "-:3: not valid JSON: trailing comma"),
        ("shadow: true\nshadow: false", "-:2: not valid YAML"),
        ("kind: Service", "holds no Tidegate config"),
        (&in_envoy("{}").replace("StringValue", "Struct"), "StringValue"),
        ("", "holds no Tidegate config"),
        (&in_envoy("shadow: true"), "-:9: expected value"),
        (&in_envoy("{}").replace("value: |", "value:"), "the JSON as a string"),
    ] {
        assert_says(&check(text).unwrap_err(), &[error]);
    }
}

#[test]
fn a_config_that_needs_the_secret_must_be_given_it() {
    let fleet = "fleet: {cluster: redis}";
    assert_says(&check(fleet).unwrap(), &["needs TIDEGATE_SECRET", "share the quotas"]);
    let plugin = in_wasm_plugin(fleet);
    assert_says(&check(&plugin).unwrap_err(), &["-:9: fleet: needs TIDEGATE_SECRET"]);
    check(plugin + "  vmConfig: {env: [{name: TIDEGATE_SECRET, valueFrom: HOST}]}").unwrap();
}

#[test]
fn warns_of_risky_choices() {
    let plugin = in_wasm_plugin("client: {key: [{jwt_claim: sub}, {header: x-id}]}")
        .replace("failStrategy: FAIL_OPEN", "phase: AUTHN");
    let warnings = ["health checks", "can invent", "does not fail open", "phase AUTHN"];
    assert_says(&check(plugin).unwrap(), &warnings);
}

#[test]
fn other_plugins_are_skipped_unless_none_is_named_tidegate() {
    let other = in_wasm_plugin("directives: []").replace("tidegate", "firewall");
    let both = format!("{other}---\n{}", in_wasm_plugin(YAML));
    assert_says(&check(both).unwrap(), &["-:8: skipped", "-:18: valid"]);
    assert_says(&check(other).unwrap_err(), &["unknown field `directives`"]);
}

#[test]
fn reads_the_most_overrides_allowed_and_prints_no_key() {
    let overrides: String = (0..tidegate::config::MAX_OVERRIDES)
        .map(|n| format!("- {{key: secret{n}, rate: 5}}\n"))
        .collect();
    let said =
        check(format!("client: {{key: [{{header: x-key}}]}}\noverrides:\n{overrides}")).unwrap();
    assert!(said.contains("50000 clients") && !said.contains("secret"));
}

#[test]
fn warns_of_rules_and_overrides_that_cannot_do_what_they_say() {
    let config = "
client: {key: [{address: {}}], rate: 50}
plans: {from: [{jwt_claim: plan}], terms: {free: {rate: 2}, closed: {burst: 0}}}
overrides: [{key: 10.0.0.0/8, burst: 0}, {key: 192.0.2.7, burst: 3}]
ceiling: {rate: 500, burst: 5}
rules:
- {name: api, match: {path_prefix: /api}, cost: 10}
- {name: search, match: {path: /api/search}}
- {name: user, match: {path_prefix: '/users/{id}'}}
";
    let said = check(config).unwrap();
    let warnings = [
        "warning: rule `search` never applies, as `api` takes",
        "warning: `path_prefix` of rule `user` takes /users/{id} letter for letter",
        "warning: rule `api` has a cost of 10, above the burst of plan `free`, `overrides[1]`, `ceiling`;",
        "warning: `overrides[0].key` is not one client",
    ];
    assert_says(&said, &warnings);
    assert_eq!(said.matches("warning").count(), warnings.len() + 1, "{said}");
}

#[test]
fn warns_of_a_cost_that_a_limit_cannot_hold() {
    let config = "
exempt_paths: [/healthz]
client: {key: [{address: {}}]}
plans: {from: [{jwt_claim: plan}]}
rules: [{name: export, match: {path: /export}, cost: 10}]
limits:
- {name: all, rate: 5}
- {name: other, match: {path: /other}, rate: 5}
- {name: points, rate: 50, cost: 20, plans: {free: {windows: [9/day]}, closed: {burst: 0}}}
";
    let said = check(config).unwrap();
    let warnings = [
        "warning: limit `all` has a cost of 10, above the burst of its own terms;",
        "warning: limit `points` has a cost of 20, above the burst of plan `free`;",
    ];
    assert_says(&said, &warnings);
    assert_eq!(said.matches("warning").count(), warnings.len(), "{said}");
}

#[test]
fn warns_of_two_limiters_of_one_name_only_in_one_chain() {
    let filter = |name| {
        format!("{{typed_config: {{config: {{name: {name}, vm_config: {{vm_id: tidegate}}}}}}}}")
    };
    let (a, b) = (filter("a"), filter("b"));
    let warns = |text: String| check(text).unwrap().contains("is also named `a`");
    assert!(warns(format!("resources: [{{http_filters: [{a}, {b}, {a}]}}]")));
    assert!(!warns(format!("resources: [{{http_filters: [{a}, {b}]}}, {{http_filters: [{a}]}}]")));
    let plugin = in_wasm_plugin("name: a");
    assert!(warns(format!("{plugin}---\n{plugin}")));
    assert!(!warns(format!("{plugin}---\n{plugin}  selector: {{matchLabels: {{app: b}}}}")));
}

#[test]
fn having_no_quota_is_called_unlimited() {
    let said = check("client: {key: [{header: a}]}\nrules: [{name: b, windows: []}]").unwrap();
    assert_says(
        &said,
        &["Each client gets unlimited requests.", "(every request): each client gets unlimited"],
    );
}

#[test]
fn reads_many_aliases_and_documents_and_refuses_what_is_too_large() {
    let overrides: String = (0..20_000).map(|n| format!("- {{key: k{n}, <<: *pro}}\n")).collect();
    let config = format!(
        "client: {{key: [{{header: a}}], anonymous: &pro {{rate: 5, burst: 1e+06}}}}\noverrides:\n{overrides}"
    );
    assert_says(&check(config).unwrap(), &["20000 clients", "bursts of up to 1000000"]);
    let documents = "kind: Service\n---\n".repeat(2_000) + &in_wasm_plugin(YAML);
    assert_says(&check(documents).unwrap(), &["-:4008: valid"]);
    assert_says(&check("- a\n".repeat(4_000_000)).unwrap_err(), &["the size limit is 8 MiB"]);
    let levels = (1..30).map(|n| format!("a{n}: &a{n} [*a{0}, *a{0}]\n", n - 1));
    let bomb = format!("a0: &a0 [x]\n{}", String::from_iter(levels));
    assert_says(&check(bomb).unwrap_err(), &["too large or too complex"]);
}

#[test]
fn no_mistake_prints_a_key() {
    for text in [
        "overrides: [hunter]",
        "overrides: {hunter: 1, hunter: 2}",
        "overrides: [{key: *hunter}]",
        "overrides: [{key: !hunter a}]",
        "overrides: [{key: \"hunter\\q\"}]",
        "overrides: [{key: @hunter}]",
        "overrides: [{key: 4417e9999}]",
        "overrides:\n- key: a\n  hunter",
        "client: {key: [{header: a}]}\nplans: {from: [{header: a}], terms: {hunter: {}}}",
    ] {
        let (Ok(said) | Err(said)) = check(text);
        assert!(!said.contains("hunter") && !said.contains("4417"), "{said}");
    }
}

#[test]
fn limits_are_explained() {
    let config = "\
client: {key: [{jwt_claim: sub}], rate: 20}
plans: {from: [{jwt_claim: plan}]}
overrides: [{limit: org, key: acme, burst: 0}]
limits:
- {name: org, key: [{metadata: [auth, org]}], rate: 10, plans: {pro: {rate: 90}}}
- {name: exports, match: {path: /export}, key: everyone, max_in_flight: 4, shadow: true}
";
    let said = check(config).unwrap().split_whitespace().collect::<Vec<_>>().join(" ");
    for sentence in [
        "Limit `org` (every request), on top of other quotas: each client named by the metadata `auth > org` gets 10/s",
        "plan `pro` gets 90/s in bursts of up to 90; overrides change the terms of 1 client, and block 1",
        "Limit `exports` (path /export), on top of other quotas: everyone together gets at most 4 in flight; in shadow mode",
    ] {
        assert!(said.contains(sentence), "{said}");
    }
}

#[test]
fn windows_are_explained_as_caps() {
    let said = check("client: {key: [{header: a}], windows: [9/day, 100/month]}").unwrap();
    let sentence =
        "at most 9/day (counted from midnight UTC) and at most 100/month (counted by the calendar";
    assert!(said.split_whitespace().collect::<Vec<_>>().join(" ").contains(sentence), "{said}");
}

#[test]
fn the_native_builds_configs_are_found_and_held_to_its_limits() {
    for (file, source) in
        [("envoy", r#""header": "x-client-id""#), ("envoy-gateway", "header: x-jwt-sub")]
    {
        let text =
            std::fs::read_to_string(super::repository_path(&format!("envoy/native/{file}.yaml")))
                .unwrap();
        let report = check(&text).unwrap();
        assert!(
            report.matches(": valid").count() == 2 && !report.contains("fail open"),
            "{report}"
        );
        let claim = text.replace(source, r#""jwt_claim": "sub""#);
        assert_says(&check(claim).unwrap_err(), &["claim_to_headers"]);
    }
}

#[test]
fn it_says_where_a_cost_comes_from_and_what_is_reserved() {
    let config = r#"{"limits": [
        {"name": "a", "key": "everyone", "rate": 900, "cost": {"from": "llm_usage", "estimate": 500, "max": 800}},
        {"name": "b", "key": "everyone", "rate": 5, "cost": {"from": {"header": "X-Cost"}}},
        {"name": "c", "key": "everyone", "rate": 5, "cost": {"only_status": [401, 403]}}
    ]}"#;
    let said = [
        "the tokens that the language model reports; until then it reserves 500,",
        "no response is charged more than 800",
        "header or trailer `x-cost`; until then it reserves 1% of the smallest bucket",
        "counts only if its response is 401 or 403",
    ];
    assert_says(&check(config).unwrap(), &said);
}
