mod configs;
mod docs;
mod prometheus;
mod queries;

fn read(path: &str) -> anyhow::Result<String> {
    let text = std::fs::read_to_string(tidegate_lab::repository_path(path));
    anyhow::Context::with_context(text, || format!("reading {path}"))
}
