//! The host calls that the SDK lacks, or wraps with a panic on any status it does not expect.

use tidegate::units::{Seconds, seconds};

const OK: u32 = 0;

#[derive(Clone, Copy)]
pub enum HeaderMap {
    Request = 0,
    Response = 2,
    Trailers = 3,
    CallResponse = 6,
}

#[derive(Clone, Copy)]
pub enum Buffer {
    RequestBody = 0,
    ResponseBody = 1,
    CallResponse = 4,
    PluginConfig = 7,
}

#[link(wasm_import_module = "env")]
unsafe extern "C" {
    fn proxy_get_header_map_pairs(map: u32, data: *mut *mut u8, size: *mut usize) -> u32;
    fn proxy_replace_header_map_value(
        map: u32,
        name: *const u8,
        name_size: usize,
        value: *const u8,
        value_size: usize,
    ) -> u32;
    fn proxy_add_header_map_value(
        map: u32,
        name: *const u8,
        name_size: usize,
        value: *const u8,
        value_size: usize,
    ) -> u32;
    fn proxy_get_buffer_bytes(
        buffer: u32,
        start: usize,
        limit: usize,
        data: *mut *mut u8,
        size: *mut usize,
    ) -> u32;
    fn proxy_get_property(
        path: *const u8,
        path_size: usize,
        data: *mut *mut u8,
        size: *mut usize,
    ) -> u32;
    fn proxy_set_property(
        path: *const u8,
        path_size: usize,
        value: *const u8,
        value_size: usize,
    ) -> u32;
    fn proxy_get_shared_data(
        key: *const u8,
        key_size: usize,
        data: *mut *mut u8,
        size: *mut usize,
        cas: *mut u32,
    ) -> u32;
    fn proxy_set_shared_data(
        key: *const u8,
        key_size: usize,
        value: *const u8,
        value_size: usize,
        cas: u32,
    ) -> u32;
    fn proxy_send_local_response(
        status: u32,
        details: *const u8,
        details_size: usize,
        body: *const u8,
        body_size: usize,
        headers: *const u8,
        headers_size: usize,
        grpc_status: i32,
    ) -> u32;
    fn proxy_define_metric(kind: u32, name: *const u8, name_size: usize, id: *mut u32) -> u32;
    fn proxy_register_shared_queue(name: *const u8, name_size: usize, token: *mut u32) -> u32;
    fn proxy_enqueue_shared_queue(token: u32, value: *const u8, value_size: usize) -> u32;
    fn proxy_dequeue_shared_queue(token: u32, data: *mut *mut u8, size: *mut usize) -> u32;
    fn proxy_get_metric(id: u32, value: *mut u64) -> u32;
    safe fn proxy_increment_metric(id: u32, amount: i64) -> u32;
    safe fn proxy_record_metric(id: u32, value: u64) -> u32;
    safe fn proxy_set_effective_context(id: u32) -> u32;
    safe fn proxy_continue_stream(stream: u32) -> u32;
    safe fn proxy_set_tick_period_milliseconds(period: u32) -> u32;
}

#[link(wasm_import_module = "wasi_snapshot_preview1")]
unsafe extern "C" {
    fn clock_time_get(clock: u32, precision: u64, nanoseconds: *mut u64) -> u32;
    fn random_get(buffer: *mut u8, size: usize) -> u32;
    fn environ_sizes_get(count: *mut usize, size: *mut usize) -> u32;
    fn environ_get(pointers: *mut *mut u8, buffer: *mut u8) -> u32;
}

// SAFETY, for every block below: each pointer and size comes from a live slice or local, and the
// host touches them only during the call.

/// Takes ownership of the bytes that a host call returns.
fn receive(call: impl FnOnce(*mut *mut u8, *mut usize) -> u32) -> Option<Vec<u8>> {
    let (mut data, mut size) = (std::ptr::null_mut(), 0);
    (call(&mut data, &mut size) == OK).then(|| match data.is_null() {
        true => Vec::new(),
        // SAFETY: the host got `data` from the SDK's allocator, as a boxed slice of `size` bytes.
        false => unsafe { Vec::from_raw_parts(data, size, size) },
    })
}

/// A whole header map, serialised. One call for all headers costs less than two for one each.
pub fn headers(map: HeaderMap) -> Vec<u8> {
    receive(|data, size| unsafe { proxy_get_header_map_pairs(map as u32, data, size) })
        .unwrap_or_default()
}

pub fn set_header(map: HeaderMap, name: &str, value: &str) {
    let map = map as u32;
    unsafe {
        proxy_replace_header_map_value(map, name.as_ptr(), name.len(), value.as_ptr(), value.len())
    };
}

/// For a name that the response lacks. To replace one, Envoy first indexes the whole map.
pub fn add_response_header(name: &str, value: &str) {
    let map = HeaderMap::Response as u32;
    unsafe {
        proxy_add_header_map_value(map, name.as_ptr(), name.len(), value.as_ptr(), value.len())
    };
}

pub fn buffer(buffer: Buffer, length: usize) -> Vec<u8> {
    buffer_part(buffer, 0..length)
}

pub fn buffer_part(buffer: Buffer, part: std::ops::Range<usize>) -> Vec<u8> {
    // Envoy has no buffer at all for a call that got no response.
    let read = |data, size| unsafe {
        proxy_get_buffer_bytes(buffer as u32, part.start, part.len(), data, size)
    };
    (!part.is_empty()).then(|| receive(read)).flatten().unwrap_or_default()
}

pub fn property(path: &[u8]) -> Option<Vec<u8>> {
    receive(|data, size| unsafe { proxy_get_property(path.as_ptr(), path.len(), data, size) })
}

pub fn set_property(name: &str, value: &str) {
    unsafe { proxy_set_property(name.as_ptr(), name.len(), value.as_ptr(), value.len()) };
}

pub fn shared_data(key: &[u8]) -> Option<(Vec<u8>, u32)> {
    let mut cas = 0;
    let value = receive(|data, size| unsafe {
        proxy_get_shared_data(key.as_ptr(), key.len(), data, size, &mut cas)
    })?;
    Some((value, cas))
}

pub fn set_shared_data(key: &[u8], value: &[u8], cas: u32) -> bool {
    unsafe {
        proxy_set_shared_data(key.as_ptr(), key.len(), value.as_ptr(), value.len(), cas) == OK
    }
}

/// Envoy calls the current root, on its own thread, for each item that is put on the queue.
pub fn register_queue(name: &str) -> u32 {
    let mut token = 0;
    unsafe { proxy_register_shared_queue(name.as_ptr(), name.len(), &mut token) };
    token
}

/// The item is empty: only its coming matters.
pub fn enqueue(token: u32) {
    unsafe { proxy_enqueue_shared_queue(token, b"".as_ptr(), 0) };
}

pub fn dequeue(token: u32) {
    receive(|data, size| unsafe { proxy_dequeue_shared_queue(token, data, size) });
}

/// `headers` is a serialised map.
pub fn send_response(
    status: u16,
    details: &str,
    headers: &[u8],
    body: &[u8],
    grpc_status: Option<u32>,
) {
    let grpc_status = grpc_status.map_or(-1, |status| status as i32);
    unsafe {
        proxy_send_local_response(
            status.into(),
            details.as_ptr(),
            details.len(),
            body.as_ptr(),
            body.len(),
            headers.as_ptr(),
            headers.len(),
            grpc_status,
        )
    };
}

/// `kind` is 0 for a counter and 1 for a gauge.
pub fn define_metric(kind: u32, name: &str) -> u32 {
    let mut id = u32::MAX;
    unsafe { proxy_define_metric(kind, name.as_ptr(), name.len(), &mut id) };
    id
}

pub fn metric(id: u32) -> u64 {
    let mut value = 0;
    unsafe { proxy_get_metric(id, &mut value) };
    value
}

pub fn increment_metric(id: u32, amount: i64) {
    proxy_increment_metric(id, amount);
}

pub fn record_metric(id: u32, value: u64) {
    proxy_record_metric(id, value);
}

/// Directs the following calls at another request or root. False if it is gone.
pub fn switch_context(id: u32) -> bool {
    proxy_set_effective_context(id) == OK
}

pub fn resume_request() {
    proxy_continue_stream(0);
}

pub fn set_tick_period(period: Seconds) {
    proxy_set_tick_period_milliseconds((period.0 * 1e3).round() as u32);
}

fn clock(id: u32) -> Seconds {
    let mut nanoseconds = 0;
    unsafe { clock_time_get(id, 1, &mut nanoseconds) };
    seconds(nanoseconds as f64 * 1e-9)
}

pub fn wall_clock() -> Seconds {
    clock(0)
}

/// The monotonic clock.
pub fn now() -> Seconds {
    clock(1)
}

pub fn random() -> u64 {
    let mut bytes = [0; 8];
    unsafe { random_get(bytes.as_mut_ptr(), bytes.len()) };
    u64::from_le_bytes(bytes)
}

/// Every `NAME=value`, each followed by a NUL.
pub fn environment() -> Vec<u8> {
    let (mut count, mut size) = (0, 0);
    unsafe { environ_sizes_get(&mut count, &mut size) };
    let (mut pointers, mut text) = (vec![std::ptr::null_mut(); count], vec![0; size]);
    unsafe { environ_get(pointers.as_mut_ptr(), text.as_mut_ptr()) };
    text
}
