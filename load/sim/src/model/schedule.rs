//! The seeded list of requests that a scenario's clients make.

use crate::model::{Arrivals, Group, Job, Scenario};
use rand::{Rng, SeedableRng, rngs::SmallRng};
use rand_distr::Exp1;

/// One request of demand, however often it is retried.
#[derive(Clone, Copy, Debug)]
pub struct Request {
    /// When it is first sent.
    pub at: f64,
    /// An index into [`Scenario::groups`].
    pub group: usize,
    /// Who really sent it, counted across groups. The score goes by this.
    pub client: usize,
    /// Who it claims to be. The proxy sees only this, and retries keep it.
    pub id: u64,
    /// An index into its group's calls.
    pub call: usize,
    /// Fills in the variables of the call's path.
    pub path_seed: u64,
    /// How long its body takes to send.
    pub upload: f64,
    pub job: Job,
    /// From sending it to the end of the answer, if it met no queue.
    pub unloaded: f64,
    /// How long the client waits for each attempt.
    pub patience: f64,
    /// The client means to give up early. It takes a fair share, but no answer is owed.
    pub cancelled: bool,
    /// The proxy it goes through, or none if they have not started.
    pub proxy: Option<usize>,
}

/// Every request of the run, in order of time.
pub fn schedule(scenario: &Scenario, seed: u64) -> Vec<Request> {
    let mut rng = SmallRng::seed_from_u64(seed);
    // A stream of its own, so that changing what calls cost leaves the arrivals alone.
    let details = &mut SmallRng::seed_from_u64(seed.rotate_left(24) ^ 3);
    let mut requests = Vec::new();
    let mut first_client = 0;
    let mut made_up_id = 1_000_000_000;
    for (index, group) in scenario.groups.iter().enumerate() {
        let clients = first_client..first_client + group.clients;
        first_client = clients.end;
        let (size, spacing) = match group.arrivals {
            Arrivals::Poisson => (1, 0.0),
            Arrivals::Clumps { size } | Arrivals::Batches { size } => (size, 0.0),
            Arrivals::Rotating { uses, spacing } => (uses, spacing),
        };
        for start in starts(group, size, scenario.duration, &mut rng) {
            let sender = rng.random_range(clients.clone());
            made_up_id += 1;
            let times = (0..size).map(|nth| start + f64::from(nth) * spacing);
            for at in times.filter(|&at| at < scenario.duration && group.rate.at(at) > 0.0) {
                let client = match group.arrivals {
                    Arrivals::Clumps { .. } => rng.random_range(clients.clone()),
                    _ => sender,
                };
                let id = match group.arrivals {
                    Arrivals::Rotating { .. } => made_up_id,
                    _ => client as u64,
                };
                let call = choose_call(group, at, &mut rng);
                let proxy =
                    (at >= scenario.proxies_start).then(|| rng.random_range(0..scenario.proxies));
                let request = draw(scenario, index, call, at, details);
                requests.push(Request { client, id, proxy, ..request });
            }
        }
    }
    requests.sort_by(|a, b| a.at.total_cmp(&b.at));
    requests
}

fn choose_call(group: &Group, at: f64, rng: &mut SmallRng) -> usize {
    let weights = || group.calls.iter().map(|call| call.weight.at(at));
    let mut left = rng.random::<f64>() * weights().sum::<f64>();
    let chosen = weights().position(|weight| {
        left -= weight;
        left < 0.0
    });
    chosen.unwrap_or(0)
}

/// A request with its times drawn, and as yet no sender or proxy.
fn draw(scenario: &Scenario, group: usize, index: usize, at: f64, rng: &mut SmallRng) -> Request {
    let call = &scenario.groups[group].calls[index];
    let upload = call.upload.map_or(0.0, |time| time.draw(rng));
    let job = call.job(at, rng);
    let phase = job.pool.map(|pool| scenario.pools[pool].at(at + upload));
    let work = phase.map_or(job.time, |phase| job.time * phase.slowdown + phase.delay);
    let unloaded = upload + work + job.trailing();
    let cancels = call.cancels.filter(|cancels| rng.random_bool(cancels.share));
    let timeout = scenario.scoring.allowance(unloaded) + scenario.groups[group].timeout;
    Request {
        at,
        group,
        client: 0,
        id: 0,
        call: index,
        path_seed: rng.random(),
        upload,
        job,
        unloaded,
        patience: cancels.map_or(timeout, |cancels| cancels.after.draw(rng)),
        cancelled: cancels.is_some(),
        proxy: None,
    }
}

/// When the group's runs of `size` requests begin: a Poisson process at the peak rate, thinned.
fn starts(group: &Group, size: u32, duration: f64, rng: &mut SmallRng) -> Vec<f64> {
    let peak = group.rate.peak();
    let mean_gap = f64::from(size) / (peak * group.clients as f64);
    let mut starts = Vec::new();
    let mut time = mean_gap * rng.sample::<f64, _>(Exp1);
    while time < duration {
        if rng.random::<f64>() * peak < group.rate.at(time) {
            starts.push(time);
        }
        time += mean_gap * rng.sample::<f64, _>(Exp1);
    }
    starts
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::catalog::named;
    use std::collections::HashMap;

    #[test]
    fn rates_follow_the_curve_and_the_seed_decides_the_rest() {
        let spike = named("spike").unwrap();
        let times =
            |seed| schedule(&spike, seed).iter().map(|request| request.at).collect::<Vec<_>>();
        for (span, rate) in [(0.0..8.0, 360.0), (8.0..24.0, 1392.0), (24.0..36.0, 360.0)] {
            let sent = times(1).iter().filter(|at| span.contains(*at)).count() as f64;
            assert!((sent / (span.end - span.start) / rate - 1.0).abs() < 0.06, "{span:?}: {sent}");
        }
        assert!(times(1).is_sorted());
        assert_eq!(times(1), times(1));
        assert_ne!(times(1), times(2));
    }

    #[test]
    fn a_rotating_sender_is_one_client_that_uses_each_id_a_few_times() {
        let mut scenario = named("rotating").unwrap();
        scenario.groups[2].arrivals = Arrivals::Rotating { uses: 3, spacing: 0.5 };
        let mut uses = HashMap::<u64, Vec<f64>>::new();
        for request in schedule(&scenario, 1).iter().filter(|request| request.group == 2) {
            assert_eq!(request.client, 36);
            uses.entry(request.id).or_default().push(request.at);
        }
        uses.retain(|_, times| times[0] < 23.0);
        assert!((4700..5300).contains(&uses.len()), "{}", uses.len());
        assert!(
            uses.values().all(|times| times.len() == 3 && (times[2] - times[0] - 1.0).abs() < 1e-9)
        );
    }
}
