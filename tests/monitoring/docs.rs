//! The examples in the README and under docs/.

use anyhow::Result;
use pulldown_cmark::{CodeBlockKind, Event, Parser, Tag, TagEnd};
use tidegate_lab::repository_path;

pub struct Example {
    /// The page and line.
    pub place: String,
    pub text: String,
}

/// Every block fenced as `language`.
pub fn examples(language: &str) -> Result<Vec<Example>> {
    let mut examples = Vec::new();
    let (root, docs) = (repository_path(""), repository_path("docs"));
    for entry in root.read_dir()?.chain(docs.read_dir()?) {
        let path = entry?.path();
        if path.extension().is_none_or(|extension| extension != "md") {
            continue;
        }
        let page = std::fs::read_to_string(&path)?;
        let mut open = None;
        for (event, span) in Parser::new(&page).into_offset_iter() {
            match (event, &mut open) {
                (Event::Start(Tag::CodeBlock(CodeBlockKind::Fenced(info))), _)
                    if *info == *language =>
                {
                    let line = page[..span.start].matches('\n').count() + 1;
                    open = Some(Example {
                        place: format!("{}:{line}", path.strip_prefix(&root)?.display()),
                        text: String::new(),
                    });
                }
                (Event::Text(text), Some(example)) => example.text += &text,
                (Event::End(TagEnd::CodeBlock), _) => examples.extend(open.take()),
                _ => {}
            }
        }
    }
    Ok(examples)
}
