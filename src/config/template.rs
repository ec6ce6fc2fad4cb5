//! The syntax of `match.path`.

/// What stands between two slashes of a path template.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Segment<'a> {
    Literal(&'a str),
    /// `{name}`.
    Named,
    /// `*`.
    One,
    /// A final `**`.
    Rest,
}

/// `None` if `text` is not a template.
pub fn template(text: &str) -> Option<Vec<Segment<'_>>> {
    let is_name = |name: &str| {
        !name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || "_-".contains(c))
    };
    let segments = text.strip_prefix('/')?.split('/').map(|segment| match segment {
        "*" => Some(Segment::One),
        "**" => Some(Segment::Rest),
        _ if !segment.contains(['{', '}', '*', '?', '#']) => Some(Segment::Literal(segment)),
        _ => is_name(segment.strip_prefix('{')?.strip_suffix('}')?).then_some(Segment::Named),
    });
    let segments: Vec<_> = segments.collect::<Option<_>>()?;
    (!segments.split_last()?.1.contains(&Segment::Rest)).then_some(segments)
}
