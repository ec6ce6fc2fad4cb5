//! One request, from its headers to its end.

use crate::abi::Request;
use crate::clock::{self, now};
use crate::envoy::{Body, HeaderMap};
use crate::host::Process;
use crate::root::Root;
use std::rc::Rc;
use std::sync::Arc;
use tidegate::host::Host;
use tidegate::request::Headers;
use tidegate::runtime::limiter::{Action, Limiter, Ruling, StreamId};

/// Where the wasm build's ruling lands too, so that one access log format serves both.
const RULING_STATE: &str = "wasm.tidegate";

const CONTINUE: u32 = 0;
/// Holds the headers, and stops reading the body once the buffer is full.
const HOLD: u32 = 4;

#[derive(Default)]
pub enum Stream {
    #[default]
    PassThrough,
    StatusView,
    Limited(StreamId, Arc<Root>),
}

/// Carries out an action, and says whether the request goes on.
fn apply(request: Request, action: Action) -> bool {
    match action {
        Action::Continue(Ruling::PLAIN) => return true,
        Action::Continue(ruling) => {
            request.set_filter_state(RULING_STATE, &ruling.text());
            return true;
        }
        Action::Pause => {}
        Action::Reject(reply) => {
            request.respond(reply.status, &reply.details, &reply.headers, &reply.body)
        }
    }
    false
}

impl Stream {
    pub fn request_headers(&self, request: Request, complete: bool) -> u32 {
        let goes_on = match self {
            Self::PassThrough => true,
            Self::StatusView => {
                let host: Rc<dyn Host> = Process::new(clock::MAIN_THREAD);
                let headers = request.headers(HeaderMap::Request);
                let (status, headers, body) =
                    tidegate::runtime::status::respond(&host, Headers(&headers), now());
                request.respond(status, "tidegate_status", &headers, &body);
                false
            }
            Self::Limited(id, root) => {
                let action = root.admit(*id, request, |filter| {
                    let headers = request.headers(HeaderMap::Request);
                    let action = filter.request(*id, Headers(&headers), complete, now());
                    if let Some((name, value)) = filter.limiter.request_header(*id) {
                        request.set_header(HeaderMap::Request, name, value);
                    }
                    action
                });
                apply(request, action)
            }
        };
        if goes_on { CONTINUE } else { HOLD }
    }

    pub fn wait_ended(&self, request: Request) {
        if let Self::Limited(id, root) = self
            && root.stop_waiting(*id).is_some_and(|action| apply(request, action))
        {
            request.resume();
        }
    }

    /// Does `work` if what else happens to the request is of any interest.
    fn follow(&self, request: Option<Request>, work: impl FnOnce(&mut Limiter, StreamId)) {
        if let Self::Limited(id, root) = self {
            root.with_filter(request, |filter| {
                if filter.limiter.follows(*id) {
                    work(&mut filter.limiter, *id);
                }
            });
        }
    }

    pub fn request_body(&self, request: Request, complete: bool) {
        self.follow(Some(request), |limiter, id| {
            if limiter.reads_upload(id) {
                limiter.upload(id, &request.chunk(Body::Request, 0));
            }
            if complete {
                limiter.uploaded(id, now());
            }
        });
    }

    pub fn response_headers(&self, request: Request, complete: bool) {
        self.follow(Some(request), |limiter, id| {
            let headers = request.headers(HeaderMap::Response);
            let told = limiter.response(id, Headers(&headers), complete, now());
            // Asked before any is set, which may free the bytes of the others.
            let replaces = told.iter().any(|(name, _)| Headers(&headers).get(name).is_some());
            for (name, value) in told {
                match replaces {
                    true => request.set_header(HeaderMap::Response, name, &value),
                    false => request.add_response_header(name, &value),
                }
            }
        });
    }

    pub fn response_body(&self, request: Request, complete: bool) {
        self.follow(Some(request), |limiter, id| {
            let size = request.chunk_size(Body::Response);
            let wanted = match limiter.wanted(id, size) {
                0 => Vec::new(),
                wanted => request.chunk(Body::Response, size - wanted),
            };
            limiter.body(id, &wanted, size);
            if complete {
                limiter.trailers(id, Headers(&[]), now());
            }
        });
    }

    pub fn response_trailers(&self, request: Request) {
        self.follow(Some(request), |limiter, id| {
            limiter.trailers(id, Headers(&request.headers(HeaderMap::Trailers)), now())
        });
    }

    /// Called when the request is over, and again, with no request left to ask, when it is freed.
    pub fn end(&self, request: Option<Request>) {
        self.follow(request, |limiter, id| limiter.end(id, now()));
        if let (Self::Limited(id, root), None) = (self, request) {
            root.stop_waiting(*id);
        }
    }
}
