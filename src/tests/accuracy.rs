//! How near to its quota of tokens a client with many streams comes, over many draws.

use crate::testing::{ANN, Proxy, Sent, assert_near, test};
use serde_json::{Value, json};

const TURN: f64 = 0.5;
/// The tokens that a stream writes in a turn.
const PACE: u64 = 25;
const PROMPT: u64 = 25;

struct Running {
    sent: Sent,
    written: u64,
    last: u64,
    is_aborted: bool,
}

/// The tokens of the streams that 50 callers start in five minutes. Each stream has 50 to 4,000,
/// and a fifth are aborted.
fn used(mut limit: Value, seed: u64) -> f64 {
    limit["name"] = json!("tokens");
    limit["cost"] = json!({"from": "llm_usage", "estimate": 500});
    let proxy = Proxy::new(1, json!({"limits": [limit]}));
    proxy.run(60.0 - proxy.now() % 60.0);
    let (mut random, end, mut used) = (fastrand::Rng::with_seed(seed), proxy.now() + 300.0, 0);
    let mut callers: [Option<Running>; 50] = std::array::from_fn(|_| None);
    while proxy.now() < end {
        for caller in &mut callers {
            let Some(Running { sent, written, last, is_aborted }) = caller else {
                if let Some(sent) = random.bool().then(|| proxy.open(ANN)).filter(Sent::admitted) {
                    proxy.respond(&sent, &[]);
                    let (length, is_aborted) = (random.u64(50..=4000), random.u8(..5) == 0);
                    let last = if is_aborted { random.u64(1..length) } else { length };
                    used += PROMPT + last;
                    *caller = Some(Running { sent, written: 0, last, is_aborted });
                }
                continue;
            };
            let fresh = PACE.min(*last - *written);
            *written += fresh;
            let text = "word".repeat(fresh as usize);
            proxy.body(sent, format!("data: {{\"delta\":\"{text}\"}}\n\n").as_bytes());
            if written == last {
                if !*is_aborted {
                    let usage = json!({"usage": {"input_tokens": PROMPT, "output_tokens": last}});
                    proxy.body(sent, format!("data: {usage}\n\n").as_bytes());
                    proxy.trailers(sent, &[]);
                }
                proxy.hang_up(sent);
                *caller = None;
            }
        }
        proxy.run(TURN);
    }
    used as f64
}

#[test]
fn the_first_streams_to_end_do_not_pass_for_the_usual() {
    // A bucket starts full.
    for (limit, quota) in
        [(json!({"rate": "50000/min"}), 3e5), (json!({"windows": ["50000/min"]}), 25e4)]
    {
        let mean = (0..12).map(|seed| used(limit.clone(), seed)).sum::<f64>() / 12.0;
        assert_near(mean / quota, 1.0, 0.02);
    }
}
