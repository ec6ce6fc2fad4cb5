//! One scenario for each behaviour that the standard nine leave out.

use super::{
    DISTURBED, DURATION, HEALTHY, SLOW, id_flood, long_polls, unscored, usual, while_disturbed,
};
use crate::model::{
    Arrivals, Call, Curve, Group, Phase, RateLimit, Retries, Role, Scenario, Target, Time,
};

pub fn further() -> Vec<Scenario> {
    let all = [slow_calls(), releases(), floods(), demand(), outages(), deployments()].concat();
    all.into_iter().map(|it| Scenario { target: target(&it.name), ..it }).collect()
}

fn target(name: &str) -> Target {
    match name {
        "slow-endpoint-shared"
        | "polls-start"
        | "polls-majority"
        | "polls-same-path"
        | "always-slow"
        | "bad-deploy-3"
        | "slower-release"
        | "jump-10x" => Target::Healthy,
        "flood-1" | "flood-3" | "flood-10" | "flood-5-spaced" => Target::Lost(0.01),
        "thrashing" => Target::Lost(0.03),
        "cold-start" | "three-proxies" | "slowdown-10x" | "turns-slow" | "stall"
        | "fast-failure" => Target::Lost(0.05),
        _ => Target::NearReference,
    }
}

/// Slowness that throttling would not cure, alone and hiding slowness that it would.
fn slow_calls() -> Vec<Scenario> {
    let polls = |path| long_polls(10, while_disturbed(4.0), path);
    let report = |time| Call::new("/report", Time::around(time)).on(0).unscored();
    let hit = Call::new(Call::USUAL_PATH, Time::exactly(0.001));
    vec![
        usual("slow-endpoint", "4 more clients at 2/s keep a worker 400 ms").plus(unscored(
            4,
            while_disturbed(2.0),
            report(0.4),
        )),
        usual("slow-endpoint-shared", "3% of everyone's calls keep a worker 200 ms")
            .each_group(|group| group.calls.push(report(0.2).weighted(0.03))),
        usual("polls-start", "10 clients at 4/s start long polls").plus(polls("/poll")),
        usual("polls-majority", "long polls start and are two thirds of all requests")
            .demand(2, (45.0, 45.0), (2.0, 2.0))
            .plus(long_polls(75, while_disturbed(4.0), "/poll")),
        usual("polls-same-path", "long polls start on the path that all else uses")
            .plus(polls(Call::USUAL_PATH)),
        usual("polls-slowdown", "long polls start as requests take 60 ms")
            .plus(polls("/poll"))
            .suffering(SLOW),
        usual("always-slow", "throughout, answers take 500 ms more at any load")
            .edit(|it| it.pools[0].phases[0].delay = 0.5)
            .edit(|it| it.scoring.in_time += 0.5),
        usual("turns-slow", "answers start to take 500 ms more at any load")
            .suffering(Phase { delay: 0.5, ..HEALTHY })
            .edit(|it| it.scoring.in_time += 0.5),
        usual("cache-slowdown", "half are cache hits; the rest take 100 ms")
            .each_group(|group| group.calls.push(hit.clone()))
            .suffering(Phase { slowdown: 5.0, ..HEALTHY }),
    ]
}

fn releases() -> Vec<Scenario> {
    let failing = |error_share| Phase { error_share, ..HEALTHY };
    let twice_as_slow = |name, about, workers| {
        usual(name, about)
            .edit(|it| it.disturbed.end = DURATION)
            .edit(|it| it.pools[0].phases[0].workers = workers)
            .edit(|it| {
                it.pools[0].phases.push(Phase {
                    start: DISTURBED.start,
                    slowdown: 2.0,
                    ..Phase::healthy(workers)
                })
            })
    };
    vec![
        usual("bad-deploy-3", "3% of everything gets 500").suffering(failing(0.03)),
        usual("bad-deploy-30", "30% of everything gets 500").suffering(failing(0.3)),
        twice_as_slow("slower-release", "twice as slow for good, with capacity to spare", 24),
        twice_as_slow("slower-release-short", "twice as slow for good, leaving 300/s", 12),
        usual("drift", "requests slow gradually from 20 ms to 60 ms")
            .edit(|it| it.disturbed.end = DURATION)
            .edit(|it| it.pools[0].drift = Curve::ramp(1.0, 3.0, &it.disturbed)),
    ]
}

fn floods() -> Vec<Scenario> {
    let newcomers = Group {
        arrivals: Arrivals::Rotating { uses: 1, spacing: 0.0 },
        retries: Retries { times: 9, gap: 1.0 },
        ..Group::new(Role::Newcomer, 1, while_disturbed(4.0))
    };
    let flood = |uses, (suffix, spacing)| {
        let about =
            format!("1,000/s using each id {uses}x, {spacing} s apart; 4 newcomers a second");
        usual(&format!("flood-{uses}{suffix}"), &about)
            .plus(id_flood(uses, spacing))
            .plus(newcomers.clone())
    };
    let spacings = [("", 0.001), ("-spaced", 0.5)];
    let mut floods = vec![flood(1, spacings[0])];
    floods.extend([3, 5, 10].iter().flat_map(|&uses| spacings.map(|spacing| flood(uses, spacing))));
    floods.push(
        usual("flood-spike", "a flood using each id 3x, during the spike")
            .spiking()
            .plus(id_flood(3, 0.001))
            .plus(newcomers),
    );
    floods
}

fn demand() -> Vec<Scenario> {
    let clumped = |group: &mut Group| group.arrivals = Arrivals::Clumps { size: 20 };
    vec![
        usual("clumps", "the usual mix arrives 20 at a time").each_group(clumped),
        usual("clumps-spike", "the spike arrives 20 at a time").spiking().each_group(clumped),
        usual("batches", "each heavy client sends 15 at a time")
            .edit(|it| it.groups[0].arrivals = Arrivals::Batches { size: 15 }),
        usual("load-95", "demand rises to 95% of capacity").demand(12, (22.5, 37.5), (4.0, 4.0)),
        usual("load-110", "demand rises to 110% of capacity").demand(12, (22.5, 45.0), (4.0, 4.0)),
        usual("jump-10x", "demand jumps from 48/s to 480/s, within capacity").demand(
            8,
            (4.5, 45.0),
            (0.4, 4.0),
        ),
    ]
}

fn outages() -> Vec<Scenario> {
    let limited = |rate, burst| Phase { rate_limit: Some(RateLimit { rate, burst }), ..HEALTHY };
    let pauses = (4..12).map(|nth| f64::from(nth) * 2.0).map(|at| at..at + 0.1);
    vec![
        usual("slowdown-10x", "requests take 200 ms, and count within 600 ms")
            .suffering(Phase { slowdown: 10.0, ..HEALTHY })
            .edit(|it| it.scoring.in_time = 0.6),
        usual("pauses", "the upstream freezes for 100 ms every 2 s")
            .edit(|it| it.pools[0].pauses = pauses.collect()),
        usual("stall", "nothing is answered").suffering(Phase { workers: 0, ..HEALTHY }),
        usual("fast-failure", "everything gets 503 at once").suffering(limited(0.0, 0.0)),
        usual("thrashing", "the spike, with work 10% slower for every 12 waiting")
            .spiking()
            .edit(|it| it.pools[0].phases[0].thrash = 0.1),
        usual("rate-limited", "503 at once above 200/s, with no change in latency")
            .suffering(limited(200.0, 20.0)),
    ]
}

fn deployments() -> Vec<Scenario> {
    vec![
        usual("cold-start", "the proxy starts 1 s into the slowdown; scored from 3 s later")
            .suffering(SLOW)
            .edit(|it| it.proxies_start = DISTURBED.start + 1.0)
            .edit(|it| it.scoring.from = it.proxies_start + 3.0),
        usual("three-proxies", "the slowdown, behind three proxies that share nothing")
            .suffering(SLOW)
            .edit(|it| it.proxies = 3),
        usual("three-proxies-spike", "the spike, behind three proxies that share nothing")
            .spiking()
            .edit(|it| it.proxies = 3),
    ]
}
