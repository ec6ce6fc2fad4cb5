//! Release 0.1.0 and this one hold one quota between them.

use super::{daily_quota, three_simulated};
use tidegate_tests::Result;

/// Release 0.1.0 stores four numbers for a bucket and 32 bytes for a replica, and ignores any more.
#[tokio::test]
async fn records_begin_as_those_of_0_1_0_and_need_no_more() -> Result<()> {
    let (store, mut sim) = three_simulated(daily_quota(100)).await?;
    assert_eq!(sim.burst(0, "ann", 60), 60);
    sim.run(1.0, &[])?;
    let keys: Vec<String> = store.ask("KEYS tidegate:v1:{api}:????????????????:????????")?;
    let record: Vec<u8> = store.ask(&format!("GET {}", keys[0]))?;
    let [owed, usage, rate, stamp] =
        [0, 8, 16, 24].map(|at| f64::from_le_bytes(record[at..at + 8].try_into().unwrap()));
    assert_eq!([owed, rate * 86_400.0].map(f64::round), [60.0, 100.0]);
    assert!((55.0..=60.0).contains(&usage) && (sim.now - 1.0..sim.now).contains(&stamp));

    let bucket = [80.0, usage, rate, stamp].map(f64::to_le_bytes).concat();
    let replica = [sim.now, 0.0, 0.0, 1.0].map(f64::to_le_bytes).concat();
    let mut pipeline = redis::pipe();
    pipeline.set(&keys[0], bucket).hset("tidegate:v1:{api}:replicas", &replica[24..], &replica);
    pipeline.exec(&mut store.connect()?)?;
    assert_eq!(sim.burst(1, "ann", 1), 1);
    sim.run(0.5, &[])?;
    assert_eq!(sim.burst(1, "ann", 100), 19);
    assert_eq!(sim.status(1).fleet.unwrap().replicas, 4);
    assert_eq!(sim.proxies[1].faults("fleet_secret"), 0);
    Ok(())
}
