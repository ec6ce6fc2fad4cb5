//! What the fuzz targets share. `make fuzz` runs them.

use tidegate::runtime::limiter::Action;
use tidegate::testing::{ANN, BOB, Proxy};

/// Sends requests, lets the controller run, and ends them in different ways.
pub fn exercise(proxy: &Proxy) {
    let sent = [ANN, BOB, &[], ANN, ANN, ANN].map(|fields| proxy.open(fields));
    proxy.run(0.1);
    proxy.answer(&sent[0], &[]);
    proxy.answer(&sent[1], &[(":status", "503")]);
    for sent in &sent {
        check(&sent.action);
        proxy.hang_up(sent);
    }
    proxy.run(0.3);
    serde_json::to_vec(&proxy.limiters()).unwrap();
}

/// A rejection must be a well-formed response, whatever led to it.
pub fn check(action: &Action) {
    if let Action::Reject(reply) = action {
        // gRPC and streaming Connect calls fail with 200, and say so elsewhere.
        let in_frame = reply.grpc_status.is_some() || reply.body.first() == Some(&2);
        assert!((400..600).contains(&reply.status) || reply.status == 200 && in_frame);
        for (name, value) in &reply.headers {
            assert!(!name.contains(['\r', '\n', '\0']) && !value.contains(['\r', '\n', '\0']));
        }
    }
}
