//! The contexts of single requests.

use crate::abi::{self, Buffer, HeaderMap};
use crate::root::Running;
use crate::{envoy, header_map};
use proxy_wasm::traits::{Context, HttpContext};
use proxy_wasm::types::Action as Next;
use std::cell::RefCell;
use std::rc::Rc;
use tidegate::request::Headers;
use tidegate::runtime::limiter::{Action, Ruling};

/// Envoy puts this in the filter state as `wasm.tidegate`, for the access log.
const RULING_PROPERTY: &str = "tidegate";

/// Carries out an action on the current request, and says whether the request goes on.
pub fn apply(action: Action) -> bool {
    match action {
        Action::Continue(ruling) => {
            if ruling != Ruling::PLAIN {
                abi::set_property(RULING_PROPERTY, &ruling.text());
            }
            true
        }
        Action::Pause => false,
        Action::Reject(reply) => {
            let headers = header_map::encode(&reply.headers);
            abi::send_response(
                reply.status,
                &reply.details,
                &headers,
                &reply.body,
                reply.grpc_status,
            );
            false
        }
    }
}

pub struct Limited {
    pub id: u32,
    pub running: Rc<RefCell<Running>>,
}

impl Context for Limited {}

impl HttpContext for Limited {
    fn on_http_request_headers(&mut self, _: usize, complete: bool) -> Next {
        let map = abi::headers(HeaderMap::Request);
        let running = &mut *self.running.borrow_mut();
        let action = running.filter.request(
            self.id,
            Headers(&header_map::decode(&map)),
            complete,
            abi::now(),
        );
        running.ticker.set(running.filter.tick_period());
        if let Some((name, value)) = running.filter.limiter.request_header(self.id) {
            abi::set_header(HeaderMap::Request, name, value);
        }
        if apply(action) { Next::Continue } else { Next::Pause }
    }

    fn on_http_request_body(&mut self, size: usize, complete: bool) -> Next {
        let limiter = &mut self.running.borrow_mut().filter.limiter;
        if limiter.reads_upload(self.id) {
            limiter.upload(self.id, &abi::buffer(Buffer::RequestBody, size));
        }
        if complete {
            limiter.uploaded(self.id, abi::now());
        }
        Next::Continue
    }

    fn on_http_request_trailers(&mut self, _: usize) -> Next {
        self.on_http_request_body(0, true)
    }

    fn on_http_response_headers(&mut self, _: usize, complete: bool) -> Next {
        let limiter = &mut self.running.borrow_mut().filter.limiter;
        if limiter.follows(self.id) {
            let map = abi::headers(HeaderMap::Response);
            let theirs = Headers(&header_map::decode(&map));
            for (name, value) in limiter.response(self.id, theirs, complete, abi::now()) {
                match theirs.get(name) {
                    Some(_) => abi::set_header(HeaderMap::Response, name, &value),
                    None => abi::add_response_header(name, &value),
                }
            }
        }
        Next::Continue
    }

    fn on_http_response_body(&mut self, size: usize, complete: bool) -> Next {
        let limiter = &mut self.running.borrow_mut().filter.limiter;
        let wanted = size - limiter.wanted(self.id, size)..size;
        limiter.body(self.id, &abi::buffer_part(Buffer::ResponseBody, wanted), size);
        if complete && limiter.follows(self.id) {
            limiter.trailers(self.id, Headers(&[]), abi::now());
        }
        Next::Continue
    }

    fn on_http_response_trailers(&mut self, _: usize) -> Next {
        let limiter = &mut self.running.borrow_mut().filter.limiter;
        if limiter.follows(self.id) {
            let map = abi::headers(HeaderMap::Trailers);
            limiter.trailers(self.id, Headers(&header_map::decode(&map)), abi::now());
        }
        Next::Continue
    }
}

/// Envoy deletes every context, however its request ends.
impl Drop for Limited {
    fn drop(&mut self) {
        let limiter = &mut self.running.borrow_mut().filter.limiter;
        if limiter.follows(self.id) {
            limiter.end(self.id, abi::now());
        }
    }
}

pub struct StatusView;

impl Context for StatusView {}

impl HttpContext for StatusView {
    fn on_http_request_headers(&mut self, _: usize, _: bool) -> Next {
        let map = abi::headers(HeaderMap::Request);
        let request = Headers(&header_map::decode(&map));
        let (status, headers, body) =
            tidegate::runtime::status::respond(&envoy::host(), request, abi::now());
        let headers = header_map::encode(&headers);
        abi::send_response(status, "tidegate_status", &headers, &body, None);
        Next::Pause
    }
}

/// For a root that has no business with requests.
pub struct PassThrough;

impl Context for PassThrough {}

impl HttpContext for PassThrough {}
