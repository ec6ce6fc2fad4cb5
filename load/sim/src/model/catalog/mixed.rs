//! Mixed services in overload.

use super::services::{
    DISTURBED, call, catalog, completions, heavy, orders, quiet, reports, service, shop,
};
use crate::model::{Call, Cancels, Order, Phase, Pool, Scenario, Time};

pub fn mixed() -> Vec<Scenario> {
    [hogs(), lost_capacity(), surges()].concat()
}

fn hogs() -> Vec<Scenario> {
    let hog = |name, about, call| shop(name, about).plus(heavy(1, (0.0, 40.0), [call]));
    let cancels = Some(Cancels { share: 1.0, after: Time::around(0.1) });
    let audit = || call("/audit", 0.3).on(0);
    let graphql = |mean| [Call::new("/graphql", Time { mean, sigma: 0.5 }).on(0)];
    let grpc = |path, time| Call { grpc: true, ..call(path, time).on(0) };
    vec![
        hog("hog", "one client of the shop asks for 40 reports a second", reports()),
        hog("hog-hangs-up", "the hog hangs up after 100 ms", Call { cancels, ..reports() }),
        hog("hog-varies-path", "the hog never repeats a path", call("/{slug}/{slug}", 0.3).on(0)),
        hog("hog-new-endpoint", "the hog calls what nobody has", audit()),
        hog(
            "hog-never-waits",
            "it calls what nobody has, and hangs up",
            Call { cancels, ..audit() },
        ),
        hog("hog-grpc", "the hog's calls are gRPC", grpc("/shop.Reports/Build", 0.3)),
        service("one-path", "all is /graphql; 4 costly clients go to 10/s", [Pool::of(12)])
            .plus(quiet(30, 10.0, graphql(0.015)))
            .plus(heavy(4, (1.0, 10.0), graphql(0.35))),
    ]
}

pub fn slowing(workers: usize, slowdown: f64) -> Pool {
    let healthy = Phase::healthy(workers);
    Pool::pulse(healthy, Phase { slowdown, ..healthy }, &DISTURBED)
}

pub fn shrinking(workers: usize, left: usize) -> Pool {
    Pool::pulse(Phase::healthy(workers), Phase::healthy(left), &DISTURBED)
}

fn lost_capacity() -> Vec<Scenario> {
    let browsing = || [catalog().weighted(0.6), orders().weighted(0.4)];
    let shopping = |searches: f64| {
        let search = call("/search", 0.03).on(0).weighted(searches);
        [search, call("/cart", 0.02).on(1).weighted(1.0 - searches)]
    };
    let two_pools = |name, about, cart| {
        service(name, about, [shrinking(8, 2), cart])
            .plus(quiet(30, 4.0, shopping(0.25)))
            .plus(heavy(6, (45.0, 45.0), shopping(0.5)))
    };
    let api = || [call("/api", 0.04).on(0)];
    let half_cached = || [call("/items/{id}", 0.002), call("/items/{id}", 0.025).on(0)];
    vec![
        service("db-slow", "the pool behind 40% of calls slows fivefold", [slowing(8, 5.0)])
            .plus(quiet(30, 5.0, browsing()))
            .plus(heavy(6, (50.0, 50.0), browsing())),
        two_pools("two-pools", "/search drops from 8 workers to 2; /cart is well", Pool::of(12)),
        two_pools("both-pools", "/search drops to 2 workers as /cart slows", slowing(12, 4.0)),
        service("many-proxies", "6 proxies; 8 workers drop to 3", [shrinking(8, 3)])
            .plus(quiet(15, 2.0, api()))
            .plus(heavy(4, (25.0, 25.0), api()))
            .edit(|it| it.proxies = 6),
        service("slow-half", "on one path, misses time out behind cache hits", [slowing(10, 6.0)])
            .plus(quiet(30, 3.0, half_cached()))
            .plus(heavy(6, (50.0, 50.0), half_cached())),
    ]
}

fn surges() -> Vec<Scenario> {
    let cores = |count| [Pool { order: Order::SharedCpu, ..Pool::of(count) }];
    let render = || [Call::new("/render", Time { mean: 0.008, sigma: 0.8 }).on(0)];
    let model = |name, about, pools| {
        service(name, about, pools).plus(quiet(20, 0.4, [completions(1.5)])).plus(heavy(
            2,
            (1.0, 15.0),
            [completions(1.5)],
        ))
    };
    let convert = || [call("/convert/{uuid}", 2.0).on(0)];
    vec![
        service("cpu", "all requests share 4 cores; 12 clients go to 55/s", cores(4))
            .plus(quiet(30, 4.0, render()))
            .plus(heavy(12, (10.0, 55.0), render())),
        model("llm", "a language model with 32 places; 2 clients go to 15/s", [Pool::of(32)]),
        model("llm-batched", "the same, where every stream starts at once and slows", cores(32)),
        service(
            "slow-requests",
            "2 s requests on 40 workers; 3 clients go to 10/s",
            [Pool::of(40)],
        )
        .plus(quiet(20, 0.3, convert()))
        .plus(heavy(3, (1.0, 10.0), convert())),
    ]
}
