//! A request's attributes, by the paths and in the forms that proxy-wasm has for them.

use crate::abi::{Bytes, Request, Slice, callbacks};
use std::cell::RefCell;
use tidegate::request::{header_map, split_once};

const DYNAMIC_METADATA: u32 = 0;
const CONNECTION_ID: u32 = 28;

fn text_attribute(path: &[u8]) -> Option<u32> {
    Some(match path {
        b"response\0code_details" => 16,
        b"source\0address" => 24,
        b"connection\0subject_peer_certificate" => 33,
        b"connection\0dns_san_peer_certificate" => 35,
        b"connection\0uri_san_peer_certificate" => 37,
        b"xds\0route_name" => 61,
        _ => return None,
    })
}

type Getter = fn(Request, Bytes, Bytes) -> Option<Vec<u8>>;

const GETTERS: [Getter; 4] = [string, list, number, boolean];

#[derive(Default)]
pub struct Reader {
    /// The getter that last worked for each metadata path. Envoy logs an error for a wrong one.
    getters: RefCell<foldhash::HashMap<Vec<u8>, Getter>>,
}

impl Reader {
    pub fn read(&self, request: Request, path: &[u8]) -> Option<Vec<u8>> {
        let envoy = callbacks();
        if path == b"xds\0cluster_name" {
            copied(|name| (envoy.http_get_cluster_name)(request, name))
        } else if path == b"connection\0id" {
            let id = filled(|id| (envoy.http_filter_get_attribute_int)(request, CONNECTION_ID, id));
            id.map(|id| id.to_le_bytes().into())
        } else if let Some(name) = path.strip_prefix(b"filter_state\0") {
            copied(|value| (envoy.http_get_filter_state_typed)(request, Slice::of(name), value))
        } else if let Some(path) = path.strip_prefix(b"metadata\0filter_metadata\0") {
            self.metadata(request, path)
        } else {
            let id = text_attribute(path)?;
            copied(|value| (envoy.http_filter_get_attribute_string)(request, id, value))
        }
    }

    fn metadata(&self, request: Request, path: &[u8]) -> Option<Vec<u8>> {
        let (filter, key) = split_once(path, 0);
        let get = |getter: &Getter| getter(request, Slice::of(filter), Slice::of(key));
        let mut getters = self.getters.borrow_mut();
        getters.get(path).and_then(get).or_else(|| {
            let (getter, value) = GETTERS.iter().find_map(|it| Some((*it, get(it)?)))?;
            getters.insert(path.into(), getter);
            Some(value)
        })
    }
}

fn filled<T: Default>(fill: impl FnOnce(&mut T) -> bool) -> Option<T> {
    let mut value = T::default();
    fill(&mut value).then_some(value)
}

fn copied(lend: impl FnOnce(&mut Bytes<'static>) -> bool) -> Option<Vec<u8>> {
    filled(lend).map(|bytes| bytes.get().into())
}

fn string(request: Request, filter: Bytes, key: Bytes) -> Option<Vec<u8>> {
    copied(|it| (callbacks().http_get_metadata_string)(request, DYNAMIC_METADATA, filter, key, it))
}

fn number(request: Request, filter: Bytes, key: Bytes) -> Option<Vec<u8>> {
    let get = callbacks().http_get_metadata_number;
    filled(|it| get(request, DYNAMIC_METADATA, filter, key, it)).map(|it| it.to_le_bytes().into())
}

fn boolean(request: Request, filter: Bytes, key: Bytes) -> Option<Vec<u8>> {
    let get = callbacks().http_get_metadata_bool;
    filled(|it| get(request, DYNAMIC_METADATA, filter, key, it)).map(|it| vec![it.into()])
}

/// The strings in a list, as a map with no values.
fn list(request: Request, filter: Bytes, key: Bytes) -> Option<Vec<u8>> {
    let (size, item) =
        (callbacks().http_get_metadata_list_size, callbacks().http_get_metadata_list_string);
    let size = filled(|it| size(request, DYNAMIC_METADATA, filter, key, it))?;
    let item = |index| copied(|it| item(request, DYNAMIC_METADATA, filter, key, index, it));
    let items = (0..size).filter_map(|index| Some((String::from_utf8(item(index)?).ok()?, "")));
    Some(header_map::encode(&Vec::from_iter(items)))
}
