//! Walks JSON as it passes, in fixed memory, however it is cut into chunks.

use crate::config::{MAX_POINTER_DEPTH, MAX_POINTER_NAME};
use bufjson::lexical::Token;
use bufjson::lexical::state::{Machine, Next};

/// The lexer keeps a copy of the last piece that it was given.
const PIECE: usize = 4 << 10;
/// A name or a number that is longer is of no interest. An escape takes six bytes for one.
const LONGEST_KEPT: usize = 6 * MAX_POINTER_NAME + 2;

/// A watcher's own name for where a value is.
pub type Place = u8;
pub const ROOT: Place = 0;
/// Nothing at this place, or below it, is of interest.
pub const ELSEWHERE: Place = Place::MAX;

#[derive(Clone, Copy)]
pub enum Step<'a> {
    Name(&'a [u8]),
    Index(u32),
}

pub trait Watcher {
    /// The place of a member or an item of the value at `from`.
    fn step(&mut self, from: Place, step: Step) -> Place;

    /// Whether the value at this place is read as a number, in quotes or not.
    fn holds_number(&self, _: Place) -> bool {
        false
    }

    fn number(&mut self, _: Place, _: f64) {}

    /// Some more bytes of a string.
    fn text(&mut self, _: Place, _bytes: usize) {}

    /// An object has ended.
    fn close(&mut self, _: Place) {}

    /// These bytes follow a mistake in the JSON, so nothing is known of them.
    fn unreadable(&mut self, _bytes: usize) {}
}

/// An object or an array that is open.
struct Container {
    place: Place,
    /// For an array, the item being read.
    index: Option<u32>,
}

pub struct Walker {
    lexer: Machine<Vec<u8>>,
    open: Vec<Container>,
    /// How many more are open inside one that is of no interest, or too deep.
    skipped: u32,
    /// The place of the next value.
    place: Place,
    expects_name: bool,
    /// The start of a token that a chunk cut off.
    kept: Vec<u8>,
    in_token: bool,
    broken: bool,
}

impl Default for Walker {
    fn default() -> Self {
        Self {
            lexer: Machine::new(Vec::new()),
            open: Vec::new(),
            skipped: 0,
            place: ROOT,
            expects_name: false,
            kept: Vec::new(),
            in_token: false,
            broken: false,
        }
    }
}

/// A number that a cost can be: not negative.
pub fn amount(text: &[u8]) -> Option<f64> {
    serde_json::from_str(str::from_utf8(text).ok()?).ok().filter(|amount| *amount >= 0.0)
}

impl Walker {
    /// Forgets any document that is unfinished.
    pub fn restart(&mut self) {
        if self.broken || self.in_token || !self.open.is_empty() {
            *self = Self::default();
        }
    }

    pub fn push(&mut self, chunk: &[u8], watcher: &mut dyn Watcher) {
        for mut piece in chunk.chunks(PIECE) {
            if !self.broken {
                self.walk(&mut piece, watcher);
            }
            // What never began an object may be no JSON at all, as `[DONE]` is not.
            if self.broken && self.open.iter().any(|open| open.index.is_none()) {
                watcher.unreadable(piece.len());
            }
        }
    }

    /// Leaves in `rest` what could not be read.
    fn walk(&mut self, rest: &mut &[u8], watcher: &mut dyn Watcher) {
        let mut next = self.lexer.resume(rest.to_vec());
        loop {
            let (token, length, ending) = match next {
                Next::Done(token, escaped, length) => (token, length, Some(escaped)),
                Next::Part(token, length) => (token, length, None),
                Next::Nil => return,
                Next::Err(_) => return self.broken = true,
            };
            let bytes = rest.split_off(..length).unwrap_or_default();
            match token {
                Token::ObjBegin | Token::ArrBegin => self.begin(token == Token::ArrBegin, watcher),
                Token::ObjEnd | Token::ArrEnd if self.skipped > 0 => self.skipped -= 1,
                _ if self.skipped > 0 => {}
                Token::ObjEnd | Token::ArrEnd => self.end(watcher),
                Token::ValueSep => self.advance(watcher),
                Token::Str | Token::Num => self.scalar(token, bytes, ending, watcher),
                _ => {}
            }
            self.in_token = ending.is_none();
            if self.in_token {
                return;
            }
            next = self.lexer.next();
        }
    }

    fn begin(&mut self, is_array: bool, watcher: &mut dyn Watcher) {
        if self.skipped > 0 || self.place == ELSEWHERE || self.open.len() == MAX_POINTER_DEPTH {
            self.skipped = self.skipped.saturating_add(1);
            return;
        }
        self.open.push(Container { place: self.place, index: is_array.then_some(u32::MAX) });
        self.advance(watcher);
    }

    /// Moves on to the next member or item.
    fn advance(&mut self, watcher: &mut dyn Watcher) {
        match self.open.last_mut() {
            Some(Container { place, index: Some(index) }) => {
                *index = index.wrapping_add(1);
                (self.place, self.expects_name) =
                    (watcher.step(*place, Step::Index(*index)), false);
            }
            Some(_) => (self.place, self.expects_name) = (ELSEWHERE, true),
            None => {}
        }
    }

    fn end(&mut self, watcher: &mut dyn Watcher) {
        if let Some(Container { place, index: None }) = self.open.pop() {
            watcher.close(place);
        }
        self.place = if self.open.is_empty() { ROOT } else { ELSEWHERE };
        self.expects_name = false;
    }

    /// `ending` is set for a token's last part, and says whether the token has escapes.
    fn scalar(
        &mut self,
        token: Token,
        bytes: &[u8],
        ending: Option<bool>,
        watcher: &mut dyn Watcher,
    ) {
        if !self.expects_name && (self.place == ELSEWHERE || !watcher.holds_number(self.place)) {
            if token == Token::Str && self.place != ELSEWHERE {
                let quotes = usize::from(!self.in_token) + usize::from(ending.is_some());
                watcher.text(self.place, bytes.len().saturating_sub(quotes));
            }
            return;
        }
        let whole = if self.in_token || ending.is_none() {
            self.kept.extend(bytes.iter().take(LONGEST_KEPT + 1 - self.kept.len()));
            &self.kept
        } else {
            bytes
        };
        let Some(escaped) = ending else {
            return;
        };
        let whole = if whole.len() > LONGEST_KEPT { b"" } else { whole };
        let unescaped: Option<String> =
            escaped.then(|| serde_json::from_str(str::from_utf8(whole).ok()?).ok()).flatten();
        let text = match (&unescaped, whole) {
            (Some(text), _) => text.as_bytes(),
            (None, [b'"', text @ .., b'"']) | (None, text) => text,
        };
        if std::mem::take(&mut self.expects_name) {
            let parent = self.open.last().map_or(ROOT, |parent| parent.place);
            self.place = watcher.step(parent, Step::Name(text));
        } else if let Some(amount) = amount(text) {
            watcher.number(self.place, amount);
        }
        self.kept.clear();
    }
}
