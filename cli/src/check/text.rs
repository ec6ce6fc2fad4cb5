//! JSON or YAML text, and the line of the file that each of its fields is on.

use serde::de::{self, Deserialize, Deserializer, Visitor};
use serde_json::Value;
use serde_saphyr::{Spanned, UserMessageFormatter};
use std::cell::OnceCell;
use std::collections::HashMap;
use std::fmt;
use std::rc::Rc;

/// Enough for the largest config that the module takes.
const MAX_NODES: usize = 1_000_000;

#[derive(Clone)]
pub struct Fault {
    pub line: Option<usize>,
    pub message: String,
}

impl Fault {
    pub fn new(line: Option<usize>, message: impl ToString) -> Self {
        let message = message.to_string();
        Self { line, message }
    }
}

/// Splits a parser's message from the line that it ends by naming.
pub fn without_position(message: &str) -> (&str, Option<usize>) {
    let split = message.rsplit_once(" at line ").and_then(|(message, at)| {
        let line = at.split([' ', ',']).next()?.parse().ok()?;
        Some((message, Some(line)))
    });
    split.unwrap_or((message, None))
}

/// A file, or a string inside one.
pub struct Text {
    pub text: String,
    /// The text that holds this one, and the field that does.
    within: Option<Place>,
    /// For each document, the line of each field's path.
    lines: OnceCell<Vec<HashMap<String, usize>>>,
    /// The offset at which each line starts.
    starts: OnceCell<Vec<usize>>,
}

/// A field of one document, by a path such as `rules[2].rate`.
#[derive(Clone)]
pub struct Place {
    text: Rc<Text>,
    document: usize,
    path: String,
}

impl Text {
    pub fn new(text: String) -> Rc<Self> {
        Self::held(text, None)
    }

    fn held(text: String, within: Option<Place>) -> Rc<Self> {
        Rc::new(Self { text, within, lines: OnceCell::new(), starts: OnceCell::new() })
    }

    pub fn root(self: &Rc<Self>, document: usize) -> Place {
        let (text, path) = (self.clone(), String::new());
        Place { text, document, path }
    }

    pub fn looks_like_json(&self) -> bool {
        self.text.trim_start().starts_with('{')
    }

    pub fn json(&self) -> Result<Value, Fault> {
        serde_json::from_str(&self.text).map_err(|error| self.fault("JSON", &error.to_string()))
    }

    pub fn yaml(&self) -> Result<Vec<Value>, Fault> {
        documents(&self.text).map_err(|error| {
            let message = error.without_snippet().render_with_formatter(&UserMessageFormatter);
            // What the parser quotes, such as a repeated name or a tag, may be a key.
            let quoted = message
                .split_once('`')
                .and_then(|(start, rest)| Some((start, rest.rsplit_once('`')?)));
            match quoted {
                Some((start, (text, end))) if text.len() > 2 => {
                    self.fault("YAML", &format!("{}{end}", start.trim_end()))
                }
                _ => self.fault("YAML", &message),
            }
        })
    }

    fn fault(&self, format: &str, message: &str) -> Fault {
        let (message, line) = without_position(message);
        // Pasting from a web page brings spaces that look ordinary and are not.
        let mut lines = self.text.lines().take(line.unwrap_or(0));
        let pasted = lines.position(|line| line.contains('\u{a0}'));
        let pasted = pasted.and_then(|index| self.file_line(index + 1));
        let hint =
            pasted.map_or(String::new(), |line| format!("; line {line} has a no-break space"));
        let line = line.and_then(|line| self.file_line(line));
        Fault::new(line, format!("not valid {format}: {message}{hint}"))
    }

    fn after_line(&self, line: usize) -> &str {
        let ends = || self.text.match_indices('\n').map(|(end, _)| end + 1);
        let starts = self.starts.get_or_init(|| [0].into_iter().chain(ends()).collect());
        starts.get(line).map_or("", |start| &self.text[*start..])
    }

    /// Exact for a block that keeps its line breaks; otherwise the line where the string starts.
    pub fn file_line(&self, line: usize) -> Option<usize> {
        let Some(place) = &self.within else {
            return Some(line);
        };
        let start = place.own_line()?;
        let outer = place.text.after_line(start).lines().take(line);
        let inner = self.text.lines().take(line);
        let kept = outer.map(str::trim).eq(inner.map(str::trim));
        place.text.file_line(if kept { start + line } else { start })
    }
}

impl Place {
    pub fn field(&self, name: &str) -> Self {
        self.at(field_path(&self.path, name))
    }

    pub fn item(&self, index: usize) -> Self {
        self.at(format!("{}[{index}]", self.path))
    }

    /// If this lies in an item of a list called `name`: what tells that list from others, and the index.
    pub fn item_of(&self, name: &str) -> Option<(String, usize)> {
        let (around, rest) = self.path.rsplit_once(&format!("{name}["))?;
        let holder = self.text.within.as_ref().map(|place| (place.document, &place.path));
        let list = format!("{holder:?} {} {around}", self.document);
        Some((list, rest.split_once(']')?.0.parse().ok()?))
    }

    fn at(&self, path: String) -> Self {
        Self { path, ..self.clone() }
    }

    /// The string that this field holds.
    pub fn open(&self, text: &str) -> Rc<Text> {
        Text::held(text.into(), Some(self.clone()))
    }

    pub fn line(&self) -> Option<usize> {
        self.text.file_line(self.own_line()?)
    }

    /// The line of this field, or else of the nearest one around it.
    fn own_line(&self) -> Option<usize> {
        let lines = self.text.lines.get_or_init(|| {
            let outlines = documents::<Outline>(&self.text.text).unwrap_or_default();
            outlines.iter().map(Outline::lines).collect()
        });
        let lines = lines.get(self.document)?;
        let mut around = std::iter::successors(Some(self.path.as_str()), |path| {
            Some(path.rsplit_once(['.', '['])?.0)
        });
        around.find_map(|path| lines.get(path).copied())
    }
}

fn field_path(path: &str, name: &str) -> String {
    let dot = if path.is_empty() { "" } else { "." };
    format!("{path}{dot}{name}")
}

fn documents<T: de::DeserializeOwned>(text: &str) -> Result<Vec<T>, serde_saphyr::Error> {
    // One bound on nodes limits the work, aliases included. The others would refuse honest files.
    let budget = serde_saphyr::budget! {
        max_nodes: MAX_NODES,
        max_events: 2 * MAX_NODES,
        max_documents: MAX_NODES,
        max_anchors: MAX_NODES,
        max_aliases: MAX_NODES,
        max_merge_keys: MAX_NODES,
        enforce_alias_anchor_ratio: false,
    };
    serde_saphyr::from_multiple_with_options(text, serde_saphyr::options! { budget: budget })
}

/// The shape of a document, without its values.
enum Outline {
    Scalar,
    Items(Vec<Spanned<Outline>>),
    Fields(Vec<(Spanned<String>, Outline)>),
}

impl Outline {
    fn lines(&self) -> HashMap<String, usize> {
        let mut lines = HashMap::new();
        let mut unvisited = vec![(String::new(), self)];
        while let Some((path, outline)) = unvisited.pop() {
            let mut visit = |path: String, at: serde_saphyr::Location, child| {
                lines.insert(path.clone(), at.line() as usize);
                unvisited.push((path, child));
            };
            match outline {
                Self::Scalar => {}
                Self::Items(items) => (items.iter().enumerate())
                    .for_each(|(n, item)| visit(format!("{path}[{n}]"), item.defined, &item.value)),
                Self::Fields(fields) => (fields.iter()).for_each(|(key, value)| {
                    visit(field_path(&path, &key.value), key.defined, value)
                }),
            }
        }
        lines
    }
}

macro_rules! scalars {
    ($($visit:ident($($value:ty)?))*) => {
        $(fn $visit<E>(self $(, _: $value)?) -> Result<Outline, E> { Ok(Outline::Scalar) })*
    };
}

impl<'de> Deserialize<'de> for Outline {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        struct Any;
        impl<'de> Visitor<'de> for Any {
            type Value = Outline;
            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("any value")
            }
            scalars!(visit_bool(bool) visit_i64(i64) visit_u64(u64) visit_f64(f64) visit_str(&str) visit_unit() visit_none());
            fn visit_seq<A: de::SeqAccess<'de>>(self, mut seq: A) -> Result<Outline, A::Error> {
                let items = std::iter::from_fn(|| seq.next_element().transpose());
                items.collect::<Result<_, _>>().map(Outline::Items)
            }
            fn visit_map<A: de::MapAccess<'de>>(self, mut map: A) -> Result<Outline, A::Error> {
                let fields = std::iter::from_fn(|| map.next_entry().transpose());
                fields.collect::<Result<_, _>>().map(Outline::Fields)
            }
        }
        input.deserialize_any(Any)
    }
}
