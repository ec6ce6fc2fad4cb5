//! The C boundary with Envoy 1.39 and later, and all of the crate's `unsafe`.
//!
//! Envoy's pointers hold until it calls the matching destroy hook, and a request's may be used only
//! on its worker. The bytes that it lends hold until the hook returns or the module changes them.

use crate::plugin::Plugin;
use crate::stream::Stream;
use crate::{envoy, guard, main_thread};
use std::ffi::{CStr, c_char, c_void};
use std::marker::PhantomData;
use std::sync::{Arc, OnceLock};

/// That of Envoy 1.39. A later Envoy logs that it has a newer one, and loads the module.
const VERSION: &CStr = c"v0.1.0";

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Slice<'a, T>(*const T, usize, PhantomData<&'a [T]>);

pub type Bytes<'a> = Slice<'a, u8>;

impl<'a, T> Slice<'a, T> {
    pub fn of(items: &'a [T]) -> Self {
        Self(items.as_ptr(), items.len(), PhantomData)
    }

    pub fn get(&self) -> &'a [T] {
        // SAFETY: it was made from a slice, or filled in by Envoy.
        if self.0.is_null() { &[] } else { unsafe { std::slice::from_raw_parts(self.0, self.1) } }
    }
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Header<'a>(pub Bytes<'a>, pub Bytes<'a>);

/// Envoy's side of one request.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Request(*mut c_void);

/// Envoy's side of one filter config.
#[repr(transparent)]
#[derive(Clone, Copy, PartialEq)]
pub struct Port(*mut c_void);

#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct SchedulerPointer(*mut c_void);

/// Values that are not `Send` in themselves, and are used by one thread at a time under a lock.
pub struct Confined<T>(pub T);

// SAFETY: Envoy lets any thread commit to a scheduler or delete it. A port is used only on Envoy's
// own threads, under the lock that its destroy hook takes.
unsafe impl Send for SchedulerPointer {}
unsafe impl Sync for SchedulerPointer {}
unsafe impl Send for Port {}
// SAFETY: each of these owns its host and all the `Rc`s made from it. None is handed out, and the
// limiter keeps none in a thread-local, so they all change threads together.
unsafe impl Send for Confined<crate::root::Running> {}
unsafe impl Send for Confined<main_thread::Controllers> {}

macro_rules! callbacks {
    ($($name:ident: $signature:ty,)*) => {
        pub struct Callbacks { $(pub $name: $signature,)* }

        /// Looked up by hand, since the loader would only name a symbol, and not the Envoy to get.
        fn look_up() -> Result<Callbacks, &'static str> {
            Ok(Callbacks { $($name: {
                let name = concat!("envoy_dynamic_module_callback_", stringify!($name), "\0");
                // SAFETY: the name ends in a NUL, and Envoy keeps each callback's signature.
                unsafe {
                    let address = libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr().cast());
                    std::mem::transmute::<*mut c_void, Option<$signature>>(address)
                }
                .ok_or(stringify!($name))?
            },)* })
        }
    };
}

type Fill<T> = unsafe extern "C" fn(Request, u32, *mut T) -> bool;
type Metadata<T> = extern "C" fn(Request, u32, Bytes, Bytes, &mut T) -> bool;
type Define = extern "C" fn(Port, Bytes, Slice<Bytes>, &mut usize) -> u32;
type Record = extern "C" fn(Port, usize, Slice<Bytes>, u64) -> u32;
type Lent = Bytes<'static>;

// A `Slice` can stand for two arguments, a pointer and a count, where both go in registers.
callbacks! {
    log: extern "C" fn(u32, Bytes),
    get_concurrency: extern "C" fn() -> u32,
    http_filter_config_define_counter: Define,
    http_filter_config_define_gauge: Define,
    http_filter_config_increment_counter: Record,
    http_filter_config_set_gauge: Record,
    http_filter_config_http_callout:
        extern "C" fn(Port, &mut u64, Bytes, Slice<Header>, Bytes, u64) -> u32,
    http_filter_config_scheduler_new: extern "C" fn(Port) -> SchedulerPointer,
    http_filter_config_scheduler_commit: extern "C" fn(SchedulerPointer, u64),
    http_filter_config_scheduler_delete: extern "C" fn(SchedulerPointer),
    http_filter_scheduler_new: extern "C" fn(Request) -> SchedulerPointer,
    http_filter_scheduler_commit: extern "C" fn(SchedulerPointer, u64),
    http_filter_scheduler_delete: extern "C" fn(SchedulerPointer),
    http_filter_get_worker_index: extern "C" fn(Request) -> u32,
    http_filter_continue_decoding: extern "C" fn(Request),
    http_send_response: extern "C" fn(Request, u32, Slice<Header>, Bytes, Bytes),
    http_get_headers_size: extern "C" fn(Request, u32) -> usize,
    http_get_headers: Fill<Header<'static>>,
    http_set_header: extern "C" fn(Request, u32, Bytes, Bytes) -> bool,
    http_add_header: extern "C" fn(Request, u32, Bytes, Bytes) -> bool,
    http_get_body_size: extern "C" fn(Request, u32) -> usize,
    http_get_body_chunks_size: extern "C" fn(Request, u32) -> usize,
    http_get_body_chunks: Fill<Lent>,
    http_get_cluster_name: extern "C" fn(Request, &mut Lent) -> bool,
    http_filter_get_attribute_string: extern "C" fn(Request, u32, &mut Lent) -> bool,
    http_filter_get_attribute_int: extern "C" fn(Request, u32, &mut u64) -> bool,
    http_get_filter_state_typed: extern "C" fn(Request, Bytes, &mut Lent) -> bool,
    http_set_filter_state_bytes: extern "C" fn(Request, Bytes, Bytes) -> bool,
    http_get_metadata_string: Metadata<Lent>,
    http_get_metadata_number: Metadata<f64>,
    http_get_metadata_bool: Metadata<bool>,
    http_get_metadata_list_size: Metadata<usize>,
    http_get_metadata_list_string:
        extern "C" fn(Request, u32, Bytes, Bytes, usize, &mut Lent) -> bool,
}

static CALLBACKS: OnceLock<Callbacks> = OnceLock::new();

/// Envoy calls no other hook unless the first has found them.
pub fn callbacks() -> &'static Callbacks {
    CALLBACKS.wait()
}

impl Request {
    pub fn header_list(&self, map: u32) -> Vec<Header<'_>> {
        self.list(map, callbacks().http_get_headers_size, callbacks().http_get_headers)
    }

    pub fn chunk_list(&self, body: u32) -> Vec<Bytes<'_>> {
        self.list(body, callbacks().http_get_body_chunks_size, callbacks().http_get_body_chunks)
    }

    fn list<T: Clone + Default>(
        self,
        which: u32,
        count: extern "C" fn(Self, u32) -> usize,
        fill: Fill<T>,
    ) -> Vec<T> {
        let mut items = vec![T::default(); count(self, which)];
        // SAFETY: Envoy writes as many items as it has just counted.
        unsafe { fill(self, which, items.as_mut_ptr()) };
        items
    }
}

/// Envoy may destroy a request inside one of its own hooks, so each hook holds a count on it.
fn held(stream: *const Stream) -> Arc<Stream> {
    // SAFETY: Envoy passes what `filter_new` returned, and has not yet destroyed it.
    unsafe {
        Arc::increment_strong_count(stream);
        Arc::from_raw(stream)
    }
}

/// Exports each hook so that a panic in it gives the default, which for a request is "continue".
macro_rules! hooks {
    ($($name:ident($($argument:tt: $type:ty),*) $(-> $result:ty)? $body:block)*) => {$(
        #[unsafe(export_name = concat!("envoy_dynamic_module_on_", stringify!($name)))]
        extern "C" fn $name($($argument: $type),*) $(-> $result)? {
            guard::hook(|| $body)
        }
    )*};
}

hooks! {
    program_init() -> *const c_char {
        let found = look_up().map(|found| _ = CALLBACKS.set(found));
        if envoy::start(found) { VERSION.as_ptr() } else { std::ptr::null() }
    }
    http_filter_config_new(port: Port, name: Bytes, text: Bytes) -> Option<Box<Plugin>> {
        Plugin::new(port, name.get(), text.get()).map(Box::new)
    }
    http_filter_config_destroy(plugin: Option<Box<Plugin>>) { drop(plugin) }
    http_filter_config_scheduled(port: Port, _: &Plugin, _: u64) { main_thread::tick(port) }
    http_filter_config_http_callout_done(
        port: Port, _: &Plugin, call: u64, _: u32,
        headers: Slice<Header>, chunks: *const Bytes, count: usize
    ) {
        main_thread::reply(port, call, headers.get(), Slice(chunks, count, PhantomData).get())
    }
    http_filter_request_headers(request: Request, stream: *const Stream, complete: bool) -> u32 {
        held(stream).request_headers(request, complete)
    }
    http_filter_request_body(request: Request, stream: *const Stream, complete: bool) -> u32 {
        held(stream).request_body(request, complete);
        0
    }
    http_filter_request_trailers(request: Request, stream: *const Stream) -> u32 {
        held(stream).request_body(request, true);
        0
    }
    http_filter_response_headers(request: Request, stream: *const Stream, complete: bool) -> u32 {
        held(stream).response_headers(request, complete);
        0
    }
    http_filter_response_body(request: Request, stream: *const Stream, complete: bool) -> u32 {
        held(stream).response_body(request, complete);
        0
    }
    http_filter_response_trailers(request: Request, stream: *const Stream) -> u32 {
        held(stream).response_trailers(request);
        0
    }
    http_filter_scheduled(request: Request, stream: *const Stream, _: u64) {
        held(stream).wait_ended(request)
    }
    http_filter_stream_complete(request: Request, stream: *const Stream) {
        held(stream).end(Some(request))
    }
    http_filter_destroy(stream: *const Stream) {
        // SAFETY: this is the count that `filter_new` gave to Envoy.
        unsafe { Arc::from_raw(stream) }.end(None)
    }

    // Envoy loads no module that lacks these. The caller clears up the arguments that they ignore.
    http_filter_local_reply() -> u32 { 0 }
    http_filter_downstream_above_write_buffer_high_watermark() {}
    http_filter_downstream_below_write_buffer_low_watermark() {}
    http_filter_http_callout_done() {}
    http_filter_http_stream_headers() {}
    http_filter_http_stream_data() {}
    http_filter_http_stream_trailers() {}
    http_filter_http_stream_complete() {}
    http_filter_http_stream_reset() {}
}

/// Never null, even after a panic: Envoy would refuse the request.
#[unsafe(export_name = "envoy_dynamic_module_on_http_filter_new")]
extern "C" fn filter_new(plugin: &Plugin, request: Request) -> *const Stream {
    Arc::into_raw(Arc::new(guard::hook(|| plugin.stream(request))))
}
