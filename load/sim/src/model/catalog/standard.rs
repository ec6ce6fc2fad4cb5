//! The nine scenarios of the scoreboard.

use super::{DISTURBED, HEALTHY, SLOW, id_flood, long_polls, unscored, usual, while_disturbed};
use crate::model::{Call, Curve, Group, Phase, Pool, Retries, Role, Scenario, Target, Time};

pub fn standard() -> Vec<Scenario> {
    let bounded = |workers, bound| Phase { workers, queue_bound: Some(bound), ..HEALTHY };
    [
        usual("steady", "no disturbance"),
        usual("noisy", "one more client goes from 10/s to 1,000/s").plus(Group::new(
            Role::Heavy,
            1,
            Curve::pulse(10.0, 1000.0, &DISTURBED),
        )),
        usual("spike", "24 heavy clients go from 10/s to 48/s, the quiet ones to 8/s").spiking(),
        usual("slowdown", "requests take 60 ms").suffering(SLOW),
        usual("errors", "4 workers, and 503 at once past 8 waiting")
            .edit(|it| it.pools[0] = Pool::pulse(bounded(12, 40), bounded(4, 8), &DISTURBED)),
        usual("retry-storm", "1 worker for 4 s; failures are retried 3 times")
            .edit(|it| it.disturbed.end = DISTURBED.start + 4.0)
            .suffering(Phase { workers: 1, ..HEALTHY })
            .each_group(|group| group.retries = Retries { times: 3, gap: 0.1 }),
        usual("poison", "one client's 30/s all get 500").plus(unscored(
            1,
            while_disturbed(30.0),
            Call { error_share: 1.0, ..Call::new(Call::USUAL_PATH, Time::exactly(0.0)) },
        )),
        usual("long-poll", "throughout, 10 clients at 4/s are held 800 ms").plus(long_polls(
            10,
            Curve::flat(4.0),
            "/poll",
        )),
        usual("rotating", "one sender at 1,000/s with a new id on each request")
            .plus(id_flood(1, 0.0)),
    ]
    .map(|scenario| scenario.aiming(Target::Standard))
    .into()
}
