//! A gateway to a language model, as the official Python clients use it.

use anyhow::{Context, ensure};
use std::collections::HashMap;
use std::net::SocketAddr;
use std::process::Stdio;
use tidegate_lab::llm::{Llm, PROMPT_TOKENS, TOKEN_MS};
use tidegate_lab::{Client, Connection, Port, Protocol, get, repository_path};
use tidegate_tests::*;
use tokio::process::Command;

const EXACT: [&str; 6] = [
    "chat_whole",
    "chat_streamed",
    "responses_whole",
    "responses_streamed",
    "messages_whole",
    "messages_streamed",
];
const ESTIMATED: [(&str, &str); 3] =
    [("chat_silent", "silent"), ("chat_aborted", "aborted"), ("messages_aborted", "aborted")];

/// `around` puts other filters beside Tidegate's.
async fn gateway(
    model: SocketAddr,
    limits: Vec<Value>,
    around: impl Fn(Value) -> Vec<Value>,
) -> Result<(Proxy, Limiter)> {
    let filters = around(filter("llm", keyed(json!({"limits": limits}))));
    let route = merge(config::route("/", "model"), json!({"route": {"timeout": "0s"}}));
    let proxy = Setup::new()?
        .edit(|envoy| envoy.cluster(config::cluster("model", model)))
        .listener(Listener::new("llm").filters(filters).route(route))
        .start()
        .await?;
    let limiter = proxy.limiter("llm").await?;
    Ok((proxy, limiter))
}

/// A limit for the client `name` alone, so that its metrics are that client's.
fn limit_of(name: &str) -> Value {
    json!({
        "name": name, "match": {"header": {"name": KEY, "value": name}},
        "rate": "1000/day", "cost": {"from": "llm_usage", "estimate": 100},
    })
}

async fn charged(limiter: &Limiter, name: &str, basis: &str) -> Result<u64> {
    limiter.reaches(&format!("rule.{name}.basis.{basis}.cost_tokens"), |tokens| tokens > 0).await
}

/// Runs every call of `tests/llm/clients.py`, and checks what each was charged.
async fn official_clients_are_charged(model: SocketAddr) -> Result<()> {
    let calls = [&EXACT[..], &ESTIMATED.map(|(call, _)| call), &["refused"]].concat();
    let limits = calls.iter().map(|call| limit_of(call)).collect();
    let (proxy, limiter) = gateway(model, limits, |own| vec![own]).await?;
    let output = Command::new(repository_path(".tools/llm-clients/bin/python"))
        .arg(repository_path("tests/llm/clients.py"))
        .arg(format!("http://{}", proxy.envoy.address("llm")))
        .args(&calls)
        .env("NO_PROXY", "*")
        .output()
        .await
        .context("run `make llm-clients` first")?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let seen: HashMap<String, u64> = serde_json::from_slice(&output.stdout)?;
    for call in EXACT.into_iter().chain(["refused"]) {
        assert_eq!(charged(&limiter, call, "reported").await?, seen[call], "{call}");
    }
    assert!((700..=1000).contains(&seen["refused"]), "{seen:?}");
    for (call, basis) in ESTIMATED {
        // The prompt comes on top, and so does what was written while the client hung up.
        let (tokens, read) = (charged(&limiter, call, basis).await?, seen[call]);
        println!("{call}: charged {tokens} for a prompt and {read} tokens read");
        assert!((read..read * 3 / 2 + 100).contains(&tokens), "{call}: {tokens} for {read}");
    }
    Ok(())
}

/// The model is a stand-in, unless `make test-llama` names a real one.
#[tokio::test]
async fn the_official_clients_are_charged_what_they_used() -> Result<()> {
    let Ok(real) = std::env::var("LLAMA_MODEL") else {
        return official_clients_are_charged(Llm::start()?.address()).await;
    };
    let port = Port::reserve()?;
    let _server = Command::new("llama-server")
        .args(["--model", &real, "--host", "127.0.0.1"])
        .args(["--port", &port.address().port().to_string(), "--threads", "1", "--ignore-eos"])
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .kill_on_drop(true)
        .spawn()?;
    let health = async || Ok(Client::new(port.address()).send(get("/health", &[])).await.ok());
    until("the model", health, |reply| reply.as_ref().is_some_and(|it| it.status() == 200)).await?;
    official_clients_are_charged(port.address()).await
}

fn gemini(client: &str, method: &str) -> Call {
    let call = by(client).method("POST").to(&format!("/v1beta/models/any:{method}"));
    call.carrying(r#"{"generationConfig": {"maxOutputTokens": 300}}"#)
}

#[tokio::test]
async fn bodies_pass_unchanged_and_undelayed() -> Result<()> {
    let gzip = json!({"name": "gzip", "typed_config": config::typed("envoy.extensions.compression.gzip.compressor.v3.Gzip", json!({}))});
    let compressor =
        config::http_filter("compressor", "Compressor", json!({"compressor_library": gzip}));
    let model = Llm::start()?;
    let limits = ["whole", "streamed", "zipped", "slow"].map(limit_of).into();
    let behind_compressor = |own| vec![compressor.clone(), own];
    let (proxy, limiter) = gateway(model.address(), limits, behind_compressor).await?;

    for (name, method) in [("whole", "generateContent"), ("streamed", "streamGenerateContent")] {
        let direct = Client::new(model.address()).send(gemini(name, method).request()).await?;
        assert_eq!(limiter.send(&gemini(name, method)).await?.body, direct.body);
        assert_eq!(charged(&limiter, name, "reported").await?, PROMPT_TOKENS + 300);
    }
    // A compressor in front of the filter still hears that the client takes gzip.
    let zipped = gemini("zipped", "generateContent").with("accept-encoding", "gzip");
    assert_eq!(limiter.send(&zipped).await?.header("content-encoding"), Some("gzip"));
    assert_eq!(charged(&limiter, "zipped", "reported").await?, PROMPT_TOKENS + 300);

    let mut connection = Connection::open(proxy.envoy.address("llm"), Protocol::Http1).await?;
    let slow = gemini("slow", "streamGenerateContent").with(TOKEN_MS, "100");
    let mut body = connection.begin(slow.request()).await?.into_body();
    http_body_util::BodyExt::frame(&mut body).await.context("no event")??;
    drop((body, connection));
    let tokens = charged(&limiter, "slow", "aborted").await?;
    assert!((PROMPT_TOKENS + 1..PROMPT_TOKENS + 150).contains(&tokens), "{tokens}");
    Ok(())
}
