//! Finds the JSON in a body: one document, several in a row, or the data of server-sent events.

use super::json::{Walker, Watcher};

const DATA: &[u8] = b"data:";
/// Spaces and the bytes of a byte-order mark.
const PREAMBLE: &[u8] = b" \t\r\n\xef\xbb\xbf";

#[derive(Clone, Copy, Default, PartialEq)]
enum State {
    /// The first byte tells the framing more surely than `content-type` does.
    #[default]
    Unknown,
    Json,
    /// This many bytes of the line have been those of [`DATA`].
    LineStart(usize),
    Data,
    OtherLine,
    /// A line feed may follow, and belongs to the same line end.
    AfterReturn,
}

#[derive(Default)]
pub struct Body<W> {
    pub watcher: W,
    framing: Framing,
}

impl<W: Watcher> Body<W> {
    pub fn new(watcher: W) -> Self {
        Self { watcher, framing: Framing::default() }
    }

    pub fn push(&mut self, chunk: &[u8]) {
        self.framing.push(chunk, &mut self.watcher);
    }

    pub fn is_events(&self) -> bool {
        !matches!(self.framing.state, State::Unknown | State::Json)
    }
}

#[derive(Default)]
struct Framing {
    state: State,
    walker: Walker,
}

impl Framing {
    fn push(&mut self, mut rest: &[u8], watcher: &mut dyn Watcher) {
        while let Some(&byte) = rest.first() {
            let after_line = if byte == b'\r' { State::AfterReturn } else { State::LineStart(0) };
            let ends_line = matches!(byte, b'\r' | b'\n');
            let (used, state) = match self.state {
                State::Json => return self.walker.push(rest, watcher),
                State::Unknown if PREAMBLE.contains(&byte) => (1, State::Unknown),
                State::Unknown if matches!(byte, b'{' | b'[') => (0, State::Json),
                State::Unknown => (0, State::LineStart(0)),
                State::AfterReturn => (usize::from(byte == b'\n'), State::LineStart(0)),
                State::LineStart(0) if ends_line => {
                    self.walker.restart();
                    (1, after_line)
                }
                _ if ends_line => (1, after_line),
                State::LineStart(seen) if DATA.get(seen) != Some(&byte) => (0, State::OtherLine),
                State::LineStart(seen) if seen + 1 < DATA.len() => (1, State::LineStart(seen + 1)),
                State::LineStart(_) => (1, State::Data),
                State::Data | State::OtherLine => {
                    let end = memchr::memchr2(b'\r', b'\n', rest).unwrap_or(rest.len());
                    if self.state == State::Data {
                        self.walker.push(rest.get(..end).unwrap_or_default(), watcher);
                    }
                    (end, self.state)
                }
            };
            (rest, self.state) = (rest.get(used..).unwrap_or_default(), state);
        }
    }
}
