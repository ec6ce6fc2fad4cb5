//! Costs that only the response tells, across a fleet.

use super::three_simulated;
use serde_json::{Value, json};
use tidegate::testing::{ANN, Sent};
use tidegate_lab::Upstream;
use tidegate_lab::llm::{Api, PROMPT_TOKENS};
use tidegate_tests::completions::*;
use tidegate_tests::fleet::sim::{Network, Sim};
use tidegate_tests::fleet::{Kind, Replica, Store, limiter};
use tidegate_tests::{Result, by, keyed, script};

const CHAT: Api = Api::Chat { include_usage: true };

/// A stream that is running. The baseline's pass through no proxy.
struct Running {
    completion: Completion,
    began: f64,
    written: u64,
    through: Option<(usize, Sent)>,
}

/// The tokens used by the streams that start within the run, as a part of the quota.
fn used(
    sim: &mut Sim,
    allowance: Allowance,
    mut baseline: Option<ChargingAfterwards>,
) -> Result<f64> {
    const TURN: f64 = 0.1;
    sim.random.seed(7);
    sim.run(60.0 - sim.now % 60.0, &[])?;
    let (start, mut used) = (sim.now, 0);
    let mut callers: [Option<Running>; CALLERS] = std::array::from_fn(|_| None);
    while sim.now - start < MINUTES * 60.0 || callers.iter().any(Option::is_some) {
        let now = sim.now - start;
        for caller in &mut callers {
            let Some(Running { completion, began, written, through }) = caller else {
                if now < MINUTES * 60.0 && sim.random.f64() < TURN / RETRY_SECONDS {
                    let replica = sim.random.usize(..sim.proxies.len());
                    let through =
                        baseline.is_none().then(|| (replica, sim.proxies[replica].open(ANN)));
                    let admitted = through.as_ref().is_some_and(|(_, sent)| sent.admitted())
                        || baseline.as_mut().is_some_and(|it| it.admits(now));
                    if admitted {
                        through
                            .iter()
                            .for_each(|(at, sent)| _ = sim.proxies[*at].respond(sent, &[]));
                        let completion = Completion::draw(&mut sim.random);
                        *caller = Some(Running { completion, began: now, written: 0, through });
                    }
                }
                continue;
            };
            let last = completion.aborted_at.unwrap_or(completion.tokens);
            let due = last.min(((now - *began) / TOKEN_SECONDS) as u64);
            let (fresh, reports) = (std::mem::replace(written, due)..due, due == completion.tokens);
            if let Some((replica, sent)) = through {
                let proxy = &sim.proxies[*replica];
                fresh.for_each(|index| proxy.body(sent, CHAT.token(index).as_bytes()));
                if reports {
                    proxy.body(sent, CHAT.closing(due).as_bytes());
                    proxy.trailers(sent, &[]);
                }
                if due == last {
                    proxy.hang_up(sent);
                }
            }
            if due == last {
                baseline
                    .iter_mut()
                    .filter(|_| reports)
                    .for_each(|it| it.charge(PROMPT_TOKENS + due, now));
                (used, *caller) = (used + PROMPT_TOKENS + due, None);
            }
        }
        sim.run(TURN, &[])?;
    }
    Ok(used as f64 / allowance.quota())
}

#[tokio::test]
async fn fifty_streams_use_their_quota_of_tokens() -> Result<()> {
    let store = Store::start(Kind::Valkey).await?;
    for allowance in [Allowance::Rate, Allowance::Window] {
        let alone = || Sim::new(&store, &keyed(allowance.config()), 1);
        let baseline = used(&mut alone()?, allowance, Some(ChargingAfterwards::new(allowance)))?;
        let one = used(&mut alone()?, allowance, None)?;
        let three = used(&mut Sim::new(&store, &limiter(allowance.config()), 3)?, allowance, None)?;
        let said = format!("{allowance:?}: one {one:.3}, three {three:.3}, baseline {baseline:.3}");
        assert!(
            (one - 1.0).abs() <= 0.05 && (three - 1.0).abs() <= 0.1 && baseline > 1.1,
            "{said}"
        );
    }
    Ok(())
}

fn by_header(terms: Value) -> Value {
    let limit = json!({"name": "spend", "cost": {"from": {"header": "x-cost"}, "estimate": 300}});
    json!({"limits": [tidegate_tests::merge(limit, terms)]})
}

/// What each replica says is left, once it has had a request to ask about.
fn left(sim: &mut Sim) -> Result<Vec<u64>> {
    let mut left = Vec::new();
    for _ in 0..2 {
        sim.run(1.0, &[])?;
        let ask = |proxy: &tidegate::testing::Proxy| {
            let sent = proxy.open(ANN);
            let told = proxy.answer(&sent, &[(":status", "503")]);
            told.get(1).map_or(0, |it| it.1.split([';', '=']).nth(2).unwrap().parse().unwrap())
        };
        left = sim.proxies.iter().map(|proxy| ask(proxy)).collect();
    }
    Ok(left)
}

#[tokio::test]
async fn every_replica_hears_of_a_reservation_and_of_its_return() -> Result<()> {
    for terms in [json!({"rate": "1000/month"}), json!({"windows": ["1000/day"]})] {
        let (store, mut sim) = three_simulated(by_header(terms)).await?;
        let held = [0, 1, 2].map(|replica| sim.proxies[replica].open(ANN));
        assert_eq!(left(&mut sim)?, [0; 3]);
        sim.proxies[0].answer(&held[0], &[(":status", "500")]);
        sim.proxies[1].answer(&held[1], &[("x-cost", "20")]);
        assert_eq!(left(&mut sim)?, [680; 3]);

        sim.set_network(Network::Cut);
        sim.run(2.0, &[])?;
        sim.proxies[2].answer(&held[2], &[("x-cost", "100")]);
        sim.run(2.0, &[])?;
        sim.set_network(Network::GOOD);
        sim.run(8.0, &[])?;
        assert_eq!(left(&mut sim)?, [880; 3]);

        store.run("FLUSHALL")?;
        sim.run(8.0, &[])?;
        sim.join()?;
        assert_eq!(left(&mut sim)?, [880; 4]);
    }
    Ok(())
}

#[tokio::test]
async fn an_overdraft_on_one_replica_is_owed_on_all() -> Result<()> {
    let (_store, mut sim) = three_simulated(by_header(json!({"rate": "1000/min"}))).await?;
    sim.proxies[0].answer(&sim.proxies[0].open(ANN), &[("x-cost", "4000")]);
    for (wait, admitted) in [(1.0, false), (190.0, false), (10.0, true)] {
        sim.run(wait, &[])?;
        assert_eq!(sim.request(1, "ann"), admitted, "after {wait} s more");
    }
    Ok(())
}

#[tokio::test]
async fn an_overshoot_of_a_window_is_taken_from_the_next_on_every_replica() -> Result<()> {
    let (_store, mut sim) = three_simulated(by_header(json!({"windows": ["1000/20s"]}))).await?;
    let held = [0, 1].map(|replica| sim.proxies[replica].open(ANN));
    (0..2).for_each(|at| _ = sim.proxies[at].answer(&held[at], &[("x-cost", "600")]));
    for expected in [800, 1000] {
        sim.run(20.0, &[])?;
        assert_eq!(left(&mut sim)?, [expected; 3]);
    }
    Ok(())
}

#[tokio::test]
async fn real_proxies_count_only_failed_logins_together() -> Result<()> {
    let (store, upstream) = (Store::start(Kind::Valkey).await?, Upstream::instant()?);
    let guesses = json!({"name": "guesses", "rate": "5/day", "cost": {"only_status": [401]}});
    let config = limiter(json!({"limits": [guesses], "fleet": {"timeout": "5s"}}));
    let join = || Replica::join(&config, upstream.address(), store.address(), false);
    let (first, second) = (join().await?, join().await?);
    let synced = async || first.synced().await.and(second.synced().await);

    let slow = first.begin(5, &by("ann").with(script::PAUSE, "headers"));
    tidegate_tests::until("five logins", async || Ok(upstream.paused()), |it| *it == 5).await?;
    synced().await?;
    assert_eq!(second.code(&by("ann")).await?, 429);
    upstream.release();
    assert_eq!(slow.join_all().await, [200; 5]);
    synced().await?;
    let guess = by("ann").with(script::STATUS, "401");
    assert_eq!(second.race(3, |_| guess.clone()).await?, 3);
    second.synced().await?;
    first.synced().await?;
    assert_eq!(first.race(20, |_| guess.clone()).await?, 2);
    Ok(())
}
