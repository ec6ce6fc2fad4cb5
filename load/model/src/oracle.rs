//! Max-min fair shares of a known capacity.

/// What one client asked for in one window.
#[derive(Clone, Copy, Debug)]
pub struct Demand {
    pub requests: f64,
    /// The mean cost of those requests, where a normal one costs 1.
    pub cost: f64,
}

/// Each client's share in requests: its demand, cut to the one level that fills `capacity`.
/// A client that costs nothing is never cut.
pub fn fair_shares(demands: &[Demand], capacity: f64) -> Vec<f64> {
    let mut rising: Vec<_> = demands.iter().filter(|demand| demand.cost > 0.0).collect();
    rising.sort_by(|a, b| a.requests.total_cmp(&b.requests));
    let mut left = capacity.max(0.0);
    let mut cost_per_level: f64 = rising.iter().map(|demand| demand.cost).sum();
    let mut level = f64::INFINITY;
    for demand in rising {
        if demand.requests * cost_per_level > left {
            level = left / cost_per_level;
            break;
        }
        left -= demand.requests * demand.cost;
        cost_per_level -= demand.cost;
    }
    let share = |demand: &Demand| {
        if demand.cost > 0.0 { demand.requests.min(level) } else { demand.requests }
    };
    demands.iter().map(share).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use rand::{Rng, SeedableRng, rngs::SmallRng};

    fn shares(demands: &[(f64, f64)], capacity: f64) -> Vec<f64> {
        let demands: Vec<_> =
            demands.iter().map(|&(requests, cost)| Demand { requests, cost }).collect();
        fair_shares(&demands, capacity)
    }

    #[test]
    fn the_light_are_served_in_full_and_the_heavy_split_the_rest() {
        let demands = [(100.0, 1.0), (2.0, 1.0), (30.0, 1.0)];
        assert_eq!(shares(&demands, 200.0), [100.0, 2.0, 30.0]);
        assert_eq!(shares(&demands, 42.0), [20.0, 2.0, 20.0]);
        assert_eq!(shares(&demands, 3.0), [1.0; 3]);
        assert_eq!(shares(&demands, 0.0), [0.0; 3]);
    }

    #[test]
    fn costly_requests_use_more_and_free_ones_none() {
        assert_eq!(shares(&[(50.0, 3.0), (50.0, 1.0), (50.0, 0.0)], 40.0), [10.0, 10.0, 50.0]);
    }

    #[test]
    fn nothing_is_wasted_and_nobody_cut_gets_less_than_another() {
        let mut rng = SmallRng::seed_from_u64(1);
        for _ in 0..500 {
            let demands: Vec<_> =
                (0..8).map(|_| (rng.random_range(0.0..50.0), rng.random_range(0.5..2.0))).collect();
            let capacity = rng.random_range(0.0..400.0);
            let shares = shares(&demands, capacity);
            let asked: f64 = demands.iter().map(|(requests, cost)| requests * cost).sum();
            let used: f64 =
                demands.iter().zip(&shares).map(|((_, cost), share)| share * cost).sum();
            assert!((used - asked.min(capacity)).abs() < 1e-6);
            let most = shares.iter().copied().fold(0.0, f64::max);
            assert!(
                demands.iter().zip(&shares).all(|(demand, &share)| share == demand.0.min(most))
            );
        }
    }
}
