//! Max-min fair shares of a known capacity.

/// The most that any one demand gets when `capacity` is shared. Infinite if all of them fit.
pub fn fair_level(mut demands: Vec<f64>, capacity: f64) -> f64 {
    demands.sort_by(f64::total_cmp);
    let mut left = capacity.max(0.0);
    for (served, demand) in demands.iter().enumerate() {
        let level = left / (demands.len() - served) as f64;
        if *demand > level {
            return level;
        }
        left -= demand;
    }
    f64::INFINITY
}

#[cfg(test)]
mod tests {
    use super::*;
    use rand::{Rng, SeedableRng, rngs::SmallRng};

    #[test]
    fn the_light_are_served_in_full_and_the_heavy_split_the_rest() {
        let level = |capacity| fair_level(vec![100.0, 2.0, 30.0], capacity);
        assert_eq!([200.0, 42.0, 3.0, 0.0].map(level), [f64::INFINITY, 20.0, 1.0, 0.0]);
    }

    #[test]
    fn nothing_is_wasted() {
        let mut rng = SmallRng::seed_from_u64(1);
        for _ in 0..500 {
            let demands: Vec<f64> = (0..8).map(|_| rng.random_range(0.0..50.0)).collect();
            let capacity = rng.random_range(0.0..400.0);
            let level = fair_level(demands.clone(), capacity);
            let used: f64 = demands.iter().map(|demand| demand.min(level)).sum();
            assert!((used - demands.iter().sum::<f64>().min(capacity)).abs() < 1e-6);
        }
    }
}
