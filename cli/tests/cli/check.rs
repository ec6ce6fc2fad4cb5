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
        ("table: {clients: '5'}", "expected a whole number, without quotes"),
        ("adapt:", "adapt: is empty, expected an object"),
        ("{\n\u{a0}}", "line 2 has a no-break space"),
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
