//! A large fleet on a simulated clock: how exact it is, and what it costs the store.

use anyhow::Result;
use serde_json::json;
use tidegate_tests::fleet::sim::{Network, STEP, Sim};
use tidegate_tests::fleet::{Flow, Kind, Store, Tally, limiter};

const REPLICAS: usize = 100;
const CLIENTS: usize = 1_000_000;
/// The light clients take turns, so each is seen in any ten seconds.
const LIGHT_RATE: f64 = 100_000.0;
const QUOTA: f64 = 50.0;
const SECONDS: f64 = 10.0;
const EACH: usize = 20;

/// Clients of each spread: on one replica, nine tenths on one, and even over all.
fn flows(name: &str, rate: f64) -> Vec<Flow> {
    let flow = |index: usize| {
        let mut spread = vec![usize::from(index >= EACH); REPLICAS];
        spread[index] += [1, 9 * REPLICAS - 10, 0][index / EACH];
        Flow::new(&format!("{name}-{index}"), rate, &spread)
    };
    (0..3 * EACH).map(flow).collect()
}

fn show(tallies: &[Tally]) {
    let (heavy, modest) = tallies.split_at(3 * EACH);
    for (spread, tallies) in
        ["on one replica", "90% on one", "even over all"].iter().zip(heavy.chunks(EACH))
    {
        let errors =
            tallies.iter().map(|tally| 100.0 * (f64::from(tally.admitted) / SECONDS / QUOTA - 1.0));
        let (low, high) =
            (errors.clone().fold(f64::MAX, f64::min), errors.clone().fold(f64::MIN, f64::max));
        println!(
            "    160/s {spread}: {:+.1}% from the quota, from {low:+.1}% to {high:+.1}%",
            errors.sum::<f64>() / EACH as f64
        );
    }
    let sum = |part: fn(&Tally) -> u32| modest.iter().map(part).sum::<u32>();
    println!(
        "    45/s: {} admitted, {} refused",
        sum(|tally| tally.admitted),
        sum(|tally| tally.refused)
    );
}

pub async fn run(kind: Kind) -> Result<()> {
    let store = Store::start(kind).await?;
    let mut sim =
        Sim::new(&store, &limiter(json!({"client": {"rate": QUOTA, "burst": 100}})), REPLICAS)?;
    let flows = [flows("heavy", 160.0), flows("modest", 45.0)].concat();
    sim.run(6.0, &flows)?;

    let load = || {
        let cpu = store.info("used_cpu_user")? + store.info("used_cpu_sys")?;
        let bytes = store.info("total_net_input_bytes")? + store.info("total_net_output_bytes")?;
        anyhow::Ok([cpu, bytes, store.info("total_commands_processed")?])
    };
    let (before, calls, mut sent, mut light) = (load()?, sim.calls, 0, Tally::default());
    let tallies = sim.run_with(SECONDS, &flows, |sim| {
        for _ in 0..(LIGHT_RATE * STEP) as usize {
            sent += 1;
            let replica = sim.random.usize(..REPLICAS);
            light.count(sim.request(replica, &(sent % CLIENTS).to_string()));
        }
    })?;
    let after = load()?;
    let [cpu, bytes, commands] = [0, 1, 2].map(|index| (after[index] - before[index]) / SECONDS);
    println!("  {REPLICAS} replicas, over {SECONDS} s:");
    show(&tallies);
    let dropped: u64 = sim.proxies.iter().map(|proxy| proxy.host.sum("fleet_dropped")).sum();
    println!(
        "    light clients: {} admitted, {} refused; {dropped} reports dropped",
        light.admitted, light.refused
    );
    println!(
        "    the store, each second: {:.0} calls, {commands:.0} commands in scripts, {:.1} MB, {cpu:.2} s of CPU; {:.0} bytes a key",
        (sim.calls - calls) as f64 / SECONDS,
        bytes / 1e6,
        store.info("used_memory")? / store.ask::<f64>("DBSIZE")?,
    );
    sim.set_network(Network::Cut);
    println!("  with the store cut off, over {SECONDS} s:");
    show(&sim.run(SECONDS, &flows)?);
    Ok(())
}
