//! A language model's tokens: those that it reports, and the text to go by where it does not.
//!
//! | API | Where usage is | The total |
//! |---|---|---|
//! | OpenAI chat | `usage` | `total_tokens` |
//! | OpenAI responses | `usage`, or `response.usage` in an event | `total_tokens` |
//! | Anthropic | `usage`, and first `message.usage` in a stream | Input, output and two cache counts |
//! | Gemini | `usageMetadata`, in each event or item | `totalTokenCount` |

use super::json::{ELSEWHERE, Place, ROOT, Step, Watcher};

/// The rule of thumb for English, and near enough for code.
const BYTES_PER_TOKEN: f64 = 4.0;
/// An image costs about a thousand tokens, however long its base64 is.
const MEDIA_BYTES: usize = 4_000;

// The counts come first, so that a place is an index among them.
const TOTAL: Place = 1;
const INPUT: Place = 2;
const OUTPUT: Place = 3;
const CACHE_WRITTEN: Place = 4;
const CACHE_READ: Place = 5;
/// The usage of a whole response.
const FINAL_USAGE: Place = 6;
const USAGE_SO_FAR: Place = 7;
const RESPONSE: Place = 8;
const MESSAGE: Place = 9;
const ERROR: Place = 10;
/// In what the model wrote, but not itself text.
const WRITTEN: Place = 11;
const TEXT: Place = 12;
const MEDIA: Place = 13;

/// An amount of text.
#[derive(Clone, Copy, Default)]
struct Text {
    /// The events or documents that held some. Each is at least a token.
    pieces: f64,
    bytes: f64,
}

impl Text {
    fn tokens(self) -> f64 {
        self.pieces.max(self.bytes / BYTES_PER_TOKEN)
    }
}

/// Watches a response.
#[derive(Default)]
pub struct Usage {
    counts: [Option<f64>; CACHE_READ as usize + 1],
    /// Whether the counts are those of the whole response.
    pub is_final: bool,
    /// The model said that it failed, after its status said 200.
    pub failed: bool,
    all: Text,
    unreported: Text,
    event_has_text: bool,
    event_has_counts: bool,
}

impl Usage {
    /// The tokens that have been reported.
    pub fn reported(&self) -> Option<f64> {
        let [_, total, parts @ ..] = self.counts;
        total.or_else(|| parts.into_iter().flatten().reduce(|a, b| a + b))
    }

    /// The part of them that the prompt took.
    pub fn reported_prompt(&self) -> Option<f64> {
        let [_, _, input, _, written, read] = self.counts;
        input.map(|input| input + written.unwrap_or(0.0) + read.unwrap_or(0.0))
    }

    /// The tokens that all the text looks like.
    pub fn written(&self) -> f64 {
        self.all.tokens()
    }

    /// The same for the text since the last report.
    pub fn unreported(&self) -> f64 {
        self.unreported.tokens()
    }

    fn add(&mut self, bytes: usize) {
        let is_first = bytes > 0 && !self.event_has_text;
        self.event_has_text |= is_first;
        for text in [&mut self.all, &mut self.unreported] {
            text.pieces += f64::from(u8::from(is_first));
            text.bytes += bytes as f64;
        }
    }
}

impl Watcher for Usage {
    fn step(&mut self, from: Place, step: Step) -> Place {
        let Step::Name(name) = step else {
            return if matches!(from, ROOT | WRITTEN | TEXT) { from } else { ELSEWHERE };
        };
        match from {
            WRITTEN | TEXT => match name {
                b"content" | b"text" | b"refusal" | b"arguments" | b"partial_json" => TEXT,
                b"thinking" | b"reasoning" | b"reasoning_content" => TEXT,
                b"logprobs" => ELSEWHERE,
                _ => WRITTEN,
            },
            FINAL_USAGE | USAGE_SO_FAR => match name {
                b"total_tokens" | b"totalTokenCount" => TOTAL,
                b"prompt_tokens" | b"input_tokens" | b"promptTokenCount" => INPUT,
                b"completion_tokens" | b"output_tokens" | b"candidatesTokenCount" => OUTPUT,
                b"cache_creation_input_tokens" => CACHE_WRITTEN,
                b"cache_read_input_tokens" => CACHE_READ,
                _ => ELSEWHERE,
            },
            // The events that repeat finished text keep it under other names, so it counts once.
            _ => match (from, name) {
                (ROOT, b"choices" | b"candidates" | b"content" | b"output") => WRITTEN,
                (ROOT, b"delta") => TEXT,
                (ROOT | RESPONSE, b"usage") => FINAL_USAGE,
                (ROOT, b"usageMetadata") | (MESSAGE, b"usage") => USAGE_SO_FAR,
                (ROOT | RESPONSE, b"error") => ERROR,
                (ROOT, b"response") => RESPONSE,
                (ROOT, b"message") => MESSAGE,
                _ => ELSEWHERE,
            },
        }
    }

    fn holds_number(&self, place: Place) -> bool {
        (TOTAL..=CACHE_READ).contains(&place)
    }

    fn number(&mut self, place: Place, value: f64) {
        self.counts.get_mut(usize::from(place)).into_iter().for_each(|count| *count = Some(value));
        self.event_has_counts = true;
    }

    fn text(&mut self, place: Place, bytes: usize) {
        if place == TEXT {
            self.add(bytes);
        }
    }

    fn close(&mut self, place: Place) {
        match place {
            ROOT => {
                if std::mem::take(&mut self.event_has_counts) {
                    self.unreported = Text::default();
                }
                self.event_has_text = false;
            }
            FINAL_USAGE => self.is_final |= self.event_has_counts,
            ERROR => self.failed = true,
            _ => {}
        }
    }

    fn unreadable(&mut self, bytes: usize) {
        self.add(bytes);
    }
}

/// Watches a request. Every string in it is taken for part of the prompt.
#[derive(Default)]
pub struct Prompt {
    bytes: f64,
    media_left: usize,
}

impl Prompt {
    pub fn tokens(&self) -> f64 {
        self.bytes / BYTES_PER_TOKEN
    }
}

impl Watcher for Prompt {
    fn step(&mut self, _: Place, step: Step) -> Place {
        self.media_left = MEDIA_BYTES;
        match step {
            Step::Name(b"url" | b"data" | b"image_url" | b"file_data") => MEDIA,
            _ => TEXT,
        }
    }

    fn text(&mut self, place: Place, bytes: usize) {
        let bytes = if place == MEDIA { bytes.min(self.media_left) } else { bytes };
        self.media_left = self.media_left.saturating_sub(bytes);
        self.bytes += bytes as f64;
    }

    fn unreadable(&mut self, bytes: usize) {
        self.bytes += bytes as f64;
    }
}
