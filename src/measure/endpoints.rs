//! Learns path templates such as `GET /orders/*`, in fixed memory.
//!
//! A segment that looks like an id is a variable. A word is a name once it recurs, until the segment
//! before it has been followed by many different words: then only the frequent ones keep their names.
//! Each worker learns alone, and they agree because an endpoint is the hash of its template.

use crate::request::digest::ClientId;
use crate::store::{Kind, Record, Store};
use crate::units::{Seconds, seconds};
use hashbrown::HashMap;

/// The hash of a cluster, a method and a template.
pub type EndpointId = u32;

/// The hashes of the latest words that any worker has met, so that a word recurs at its second use
/// in the proxy, however many workers there are.
const SIGHTINGS: Kind = Kind::new("words");
const MAX_SIGHTINGS: usize = 512;

/// 24 bytes each. With more than this, new words are variables.
const MAX_WORDS: usize = 4096;
const MAX_DEPTH: usize = 6;
const MAX_WORD_BYTES: usize = 40;
/// More different words than this after one prefix are values, as no one routes so many by hand.
const MANY: u8 = 32;
/// A word that recurs this often is no one-off token.
const RECURRING: f32 = 8.0;
/// Among many words, one keeps its name if it has this share of their requests.
const FREQUENT: f32 = 0.03;
/// A word that one or two clients use is shown only if it is too short to be a credential.
const SHOWN_BYTES: usize = 12;
const SHOWN_CLIENTS: u32 = 3;
const SWEEP_EVERY: Seconds = seconds(1.0);
/// At each sweep. A word that was used once is forgotten after a minute.
const FADE: f32 = 0.95;
const FORGOTTEN: f32 = 0.05;

#[derive(Clone, Copy, Default)]
struct Word {
    parent: u32,
    hits: f32,
    /// One bit for each client, by its hash.
    clients: u16,
    children: u8,
    /// Whether more than [`MANY`] words have followed it.
    crowded: bool,
    recurred: bool,
    /// Whether it was frequent before its parent was crowded, so that a flood of junk cannot unseat it.
    settled: bool,
}

impl Word {
    fn is_name(&self, parent: &Self) -> bool {
        self.recurred && !parent.crowded
            || self.settled
            || self.hits >= RECURRING.max(FREQUENT * parent.hits)
    }

    fn may_be_shown(&self, text: &[u8]) -> bool {
        self.settled && (text.len() <= SHOWN_BYTES || self.clients.count_ones() >= SHOWN_CLIENTS)
    }
}

/// A request's place among the endpoints.
#[derive(Clone, Copy)]
pub struct Target<'a> {
    /// Keeps each cluster's endpoints apart.
    pub cluster: u32,
    pub method: &'a [u8],
    pub path: &'a [u8],
}

pub struct Endpoints {
    store: Store,
    words: HashMap<u32, Word>,
    swept: Seconds,
}

fn hash(prefix: u32, text: &[u8]) -> u32 {
    let mix = |hash: u32, byte: &u8| {
        (hash ^ u32::from(byte.to_ascii_lowercase())).wrapping_mul(0x9e37_79b1).rotate_left(13)
    };
    mix(text.iter().fold(prefix, mix), &b'/')
}

/// Names such as `v1` and `oauth2` have a digit or two; ids are mostly digits, or long.
fn is_word(segment: &[u8]) -> bool {
    let digits = segment.iter().filter(|byte| byte.is_ascii_digit()).count();
    let plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"-_.:".contains(byte);
    segment.len() <= MAX_WORD_BYTES
        && digits <= 2
        && !segment.first().is_some_and(u8::is_ascii_digit)
        && segment.iter().all(plain)
}

fn segments(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    path.split(|byte| *byte == b'/').filter(|segment| !segment.is_empty()).take(MAX_DEPTH)
}

impl Target<'_> {
    /// Clients can invent methods, so the unusual ones are all one.
    fn known_method(&self) -> &'static str {
        let known = ["GET", "POST", "PUT", "PATCH", "DELETE", "HEAD", "OPTIONS"];
        known.into_iter().find(|known| known.as_bytes() == self.method).unwrap_or("*")
    }

    fn root(&self) -> u32 {
        hash(self.cluster, self.known_method().as_bytes())
    }
}

impl Endpoints {
    pub fn new(store: &Store) -> Self {
        let store = Store::process_wide(store.host.clone());
        Self { store, words: HashMap::new(), swept: Seconds::ZERO }
    }

    /// The request's endpoint, after learning from it.
    pub fn learn(&mut self, target: Target, client: ClientId) -> EndpointId {
        let mut prefix = target.root();
        let mut parent = self.visit(prefix, None, client);
        for segment in segments(target.path) {
            let id = hash(prefix, segment);
            let named = parent.filter(|_| is_word(segment)).and_then(|parent| {
                self.visit(id, Some((prefix, parent)), client).filter(|word| word.is_name(&parent))
            });
            prefix = if named.is_some() { id } else { hash(prefix, b"*") };
            parent = named.or_else(|| self.visit(prefix, None, client));
        }
        prefix
    }

    /// Counts a use of a word, or of a variable if it has no `parent`. `None` if it has no room.
    fn visit(&mut self, id: u32, parent: Option<(u32, Word)>, client: ClientId) -> Option<Word> {
        if let Some(word) = self.words.get_mut(&id) {
            (word.hits, word.recurred) = (word.hits + 1.0, true);
            word.clients |= 1 << (client % 16);
            word.settled |= word.hits >= RECURRING && parent.is_some_and(|(_, word)| !word.crowded);
            return Some(*word);
        }
        if self.words.len() >= MAX_WORDS {
            return None;
        }
        if let Some(parent) = parent.and_then(|(id, _)| self.words.get_mut(&id)) {
            parent.crowded |= parent.children >= MANY;
            // Twice as many, so that there is room to count candidates beside the settled.
            if parent.children >= 2 * MANY {
                return None;
            }
            parent.children += 1;
        }
        let recurred = parent.is_some_and(|(_, parent)| !parent.crowded) && self.was_sighted(id);
        let parent = parent.map_or(0, |(id, _)| id);
        let word = Word { parent, hits: 1.0, recurred, ..Word::default() };
        self.words.insert(id, word);
        Some(word)
    }

    fn was_sighted(&self, id: u32) -> bool {
        let key = self.store.key(&SIGHTINGS, b"");
        let sighted = self.store.update(&key, |record: &mut Record<u8, u32>| {
            let sighted = record.first.contains(&id);
            if !sighted {
                record.first.insert(0, id);
                record.first.truncate(MAX_SIGHTINGS);
            }
            sighted
        });
        sighted == Some(true)
    }

    /// The template as it may be shown. Paths can hold secrets, so a word in doubt is a `*` too.
    pub fn template(&self, target: Target) -> Vec<u8> {
        let mut text = [target.known_method().as_bytes(), b" "].concat();
        let mut prefix = target.root();
        for segment in segments(target.path) {
            let id = hash(prefix, segment);
            let found = self.words.get(&id).zip(self.words.get(&prefix));
            let named = found.filter(|(word, parent)| is_word(segment) && word.is_name(parent));
            let shown = named.is_some_and(|(word, _)| word.may_be_shown(segment));
            text.push(b'/');
            text.extend(if shown { segment } else { b"*" });
            prefix = if named.is_some() { id } else { hash(prefix, b"*") };
        }
        text.extend(text.ends_with(b" ").then_some(b'/'));
        text
    }

    /// Forgets unused words, and makes room among crowded ones for new candidates.
    pub fn sweep(&mut self, now: Seconds) {
        if now - self.swept < SWEEP_EVERY {
            return;
        }
        self.swept = now;
        let is_spent = |word: &Word| {
            let parent = self.words.get(&word.parent);
            word.hits < FORGOTTEN
                || parent.is_some_and(|parent| {
                    parent.crowded && !word.is_name(parent) && word.hits < 2.0
                })
        };
        let spent: Vec<u32> =
            self.words.iter().filter(|(_, word)| is_spent(word)).map(|(id, _)| *id).collect();
        for id in spent {
            let parent = self.words.remove(&id).and_then(|word| self.words.get_mut(&word.parent));
            if let Some(parent) = parent {
                parent.children = parent.children.saturating_sub(1);
            }
        }
        self.words.values_mut().for_each(|word| word.hits *= FADE);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{MemoryHost, test};
    use hashbrown::HashSet;
    use std::rc::Rc;

    fn worker(host: &Rc<MemoryHost>) -> Endpoints {
        Endpoints::new(&Store::new(host.clone(), "api"))
    }

    fn get(path: &str) -> Target<'_> {
        Target { cluster: 1, method: b"GET", path: path.as_bytes() }
    }

    /// A different word with no digit for each number.
    fn slug(number: u64) -> String {
        number.to_string().bytes().map(|digit| char::from(digit - b'0' + b'a')).collect()
    }

    fn shown(endpoints: &Endpoints, path: &str) -> String {
        String::from_utf8(endpoints.template(get(path))).unwrap()
    }

    #[test]
    fn ids_and_spellings_make_no_new_endpoint() {
        let mut endpoints = worker(&Rc::default());
        let mut learn = |path| (0..4).map(|_| endpoints.learn(get(path), 1)).last();
        let order = learn("/v1/orders/17");
        for path in ["/v1/orders/e3b0c442-98fc-1c14", "/v1//Orders/9/"] {
            assert_eq!(learn(path), order, "{path}");
        }
        assert_ne!(learn("/v1/reports/17"), order);
        assert_ne!(learn("/v1/orders/17/../../reports/17"), order);
        assert_ne!(learn("/v2/orders/17"), order);
    }

    #[test]
    fn a_word_that_one_worker_has_met_is_a_name_to_the_next() {
        let host = Rc::default();
        let [first, second, third] = [(); 3].map(|()| worker(&host).learn(get("/export"), 1));
        assert_eq!(first, worker(&host).learn(get("/17"), 1));
        assert!(first != second && second == third);
    }

    #[test]
    fn a_segment_with_many_words_becomes_a_variable() {
        let mut endpoints = worker(&Rc::default());
        let ids: Vec<_> = (0..500)
            .map(|number| endpoints.learn(get(&format!("/posts/{}/likes", slug(number))), number))
            .collect();
        assert_eq!(ids[4..].iter().collect::<HashSet<_>>().len(), 1);
        assert_eq!(shown(&endpoints, "/posts/bc/likes"), "GET /posts/*/likes");
    }

    #[test]
    fn junk_neither_unseats_an_endpoint_nor_hides_a_busy_new_one_nor_grows_memory() {
        let mut endpoints = worker(&Rc::default());
        let orders = (0..20).map(|client| endpoints.learn(get("/orders"), client)).last();
        let (mut junk, mut export) = (0, 0);
        for number in 0..100_000 {
            let path = format!("/{}/{}", slug(number), slug(number / 7));
            endpoints.learn(get(&path), 1);
            junk = endpoints.learn(get(&format!("/{}", slug(number + 200_000))), 1);
            if number > 50_000 && number % 5 == 0 {
                export = endpoints.learn(get("/export"), 1);
            }
            endpoints.sweep(seconds(number as f64 / 5000.0));
        }
        assert_eq!(Some(endpoints.learn(get("/orders"), 1)), orders);
        assert_ne!(export, junk);
        assert!(endpoints.words.len() <= MAX_WORDS);
    }

    #[test]
    fn a_word_that_may_be_a_secret_is_not_shown() {
        let mut endpoints = worker(&Rc::default());
        for client in 0..50 {
            endpoints.learn(get("/hooks/correct-horse-battery/send"), 7);
            endpoints.learn(get("/recommendations/list"), client);
        }
        endpoints.learn(get("/hooks/once"), 7);
        assert_eq!(shown(&endpoints, "/hooks/correct-horse-battery/send"), "GET /hooks/*/send");
        assert_eq!(shown(&endpoints, "/hooks/once"), "GET /hooks/*");
        assert_eq!(shown(&endpoints, "/recommendations/list"), "GET /recommendations/list");
    }
}
