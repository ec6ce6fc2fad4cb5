//! What callers see when one pod of five slows down, or all do, under each way of shedding.

use anyhow::Result;
use serde_json::json;
use std::time::Duration;
use tidegate_lab::config::MAIN;
use tidegate_lab::upstream::Settings;
use tidegate_lab::{Client, Upstream, get, jwt};
use tidegate_tests::istio::{Istio, Workload, caller_path, callers, edited, shipped};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until, timeout};

const PODS: usize = 5;
const CLIENTS: usize = 20;
/// Half of what five healthy pods can serve.
const RATE: f64 = 500.0;
const CALM: Duration = Duration::from_secs(3);
const SICK: Duration = Duration::from_secs(10);
const IN_TIME: Duration = Duration::from_millis(500);

struct Trouble {
    callers: usize,
    sick_pods: usize,
    service_ms: f64,
}

const TROUBLES: [Trouble; 3] = [
    Trouble { callers: 1, sick_pods: 1, service_ms: 200.0 },
    Trouble { callers: 20, sick_pods: 1, service_ms: 200.0 },
    Trouble { callers: 20, sick_pods: PODS, service_ms: 60.0 },
];

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let with_503 = shipped("istio/wasmplugin-sidecar.yaml");
    let with_429 = edited(&with_503, "status: 503", "status: 429");
    let both = shipped("istio/callers.yaml");
    let (eject, retry) = both.split_once("---\n").expect("two manifests");
    println!("Requests not answered 200 within {IN_TIME:?}:\n");
    println!(
        "| Sidecars | Callers | One sick pod, 1 caller | One sick pod, 20 callers | All five sick |"
    );
    println!("|---|---|---|---|---|");
    for (name, sidecars, rules) in [
        ("No Tidegate | Istio's defaults", None, ""),
        ("429 | Eject", Some(&with_429), eject),
        ("503 | Istio's defaults", Some(&with_503), ""),
        ("503 | Eject", Some(&with_503), eject),
        ("503 | Retry", Some(&with_503), retry),
        ("503 | Eject and retry (shipped)", Some(&with_503), &both),
    ] {
        let istio = (sidecars.iter())
            .try_fold(Istio::new(Workload::Sidecar), |istio, plugin| istio.apply(plugin))?;
        let mut row = format!("| {name} |");
        for trouble in &TROUBLES {
            row += &format!(" {:.1}% |", 100.0 * failed_share(&istio, rules, trouble).await?);
        }
        println!("{row}");
    }
    Ok(())
}

fn serving_in(service_ms: f64) -> Settings {
    Settings { workers: 4, service_ms, ..Settings::default() }
}

async fn failed_share(istio: &Istio, rules: &str, trouble: &Trouble) -> Result<f64> {
    let mut pods = Vec::new();
    for _ in 0..PODS {
        let app = Upstream::modelled(serving_in(20.0))?;
        pods.push((istio.start(app.address()).await?, app));
    }
    let addresses: Vec<_> = pods.iter().map(|(sidecar, _)| sidecar.envoy.address(MAIN)).collect();
    let balancer = callers(trouble.callers, &addresses, rules).await?;
    let client = Client::new(balancer.address(MAIN));
    send_for(CALM, &client, trouble.callers).await;
    for (_, app) in &pods[..trouble.sick_pods] {
        app.set(serving_in(trouble.service_ms))?;
    }
    Ok(send_for(SICK, &client, trouble.callers).await)
}

/// Sends Poisson traffic, answered or not, and returns the share that was not served in time.
async fn send_for(span: Duration, client: &Client, callers: usize) -> f64 {
    let mut random = fastrand::Rng::with_seed(1);
    let tokens: Vec<_> =
        (0..CLIENTS).map(|n| jwt::bearer(&json!({"sub": format!("client{n}")}))).collect();
    let mut requests = JoinSet::new();
    let mut at = Instant::now();
    let end = at + span;
    while at < end {
        sleep_until(at).await;
        at += Duration::from_secs_f64(-(1.0 - random.f64()).ln() / RATE);
        let token = &tokens[random.usize(..CLIENTS)];
        let request = get(&caller_path(random.usize(..callers)), &[("authorization", token)]);
        let client = client.clone();
        requests.spawn(async move {
            let reply = timeout(2 * IN_TIME, client.send(request));
            let sent = Instant::now();
            matches!(reply.await, Ok(Ok(reply)) if reply.status() == 200)
                && sent.elapsed() <= IN_TIME
        });
    }
    let served = requests.join_all().await;
    served.iter().filter(|served| !**served).count() as f64 / served.len() as f64
}
