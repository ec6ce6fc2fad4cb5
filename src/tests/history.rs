//! What the status view remembers: each upstream's last minutes, and the hour's and day's rankings.

use crate::runtime::status::ClientStatus;
use crate::testing::{ANN, BOB, ID, Proxy, assert_near, test};
use serde_json::json;

#[test]
fn the_history_holds_five_minutes_of_demand_and_admissions() {
    let proxy =
        Proxy::new(2, json!({"ceiling": {"rate": 5, "burst": 1}, "queue": {"max_length": 1}}));
    for _ in 0..8_000 {
        proxy.admits(ANN);
        proxy.run(0.05);
    }
    let history = proxy.upstream().history;
    assert_near(history[0][0].unwrap(), 297.0, 3.0);
    for [_, demand, admitted, ceiling, _] in history {
        assert_near(demand.unwrap(), 20.0, 2.0);
        assert_near(admitted.unwrap(), 5.0, 1.5);
        assert_eq!(ceiling, Some(5.0));
    }
    proxy.run(320.0);
    assert!(proxy.upstream().history.is_empty());
}

#[test]
fn longer_rankings_remember_the_gone_and_let_a_newcomer_rise() {
    let key = json!([{"header": ID, "show": true}]);
    let proxy = Proxy::new(1, json!({"client": {"key": key, "rate": "1/day"}}));
    let first = |clients: &[ClientStatus]| clients.first().and_then(|it| it.key.clone());
    proxy.burst(200, ANN);
    for crowd in 0..60 {
        proxy.burst(50, &[(ID, &crowd.to_string())]);
        proxy.run(1.0);
    }
    proxy.run(600.0);
    let status = proxy.status();
    assert_eq!(first(&status.most_rejected), None);
    assert_eq!(first(&status.last_hour.most_rejected).unwrap(), "ann");

    // Each second of it is less than any of the crowd has in all.
    for _ in 0..150 {
        proxy.burst(2, BOB);
        proxy.run(1.0);
    }
    assert_eq!(first(&proxy.status().last_day.most_rejected).unwrap(), "bob");
    proxy.skip(12.0 * 3600.0);
    proxy.run(1.0);
    let status = proxy.status();
    assert_eq!(first(&status.last_hour.most_rejected), None);
    assert_eq!(first(&status.last_day.most_rejected).unwrap(), "bob");
}
