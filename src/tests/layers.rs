//! Each module of the crate uses only those declared above it in `lib.rs`.

use std::path::Path;

/// The names that follow `crate::`, and the `super::`s that lead as far up.
fn modules_used(source: &str, depth: usize) -> Vec<&str> {
    let code = source.lines().filter(|line| !line.trim_start().starts_with("//"));
    let code = code.take_while(|line| *line != "mod tests {");
    let roots = ["crate::".into(), "super::".repeat(depth)];
    let mut used = Vec::new();
    for line in code {
        for path in roots.iter().flat_map(|root: &String| line.split(root.as_str()).skip(1)) {
            assert!(!path.starts_with(['{', '*']), "name one module in each import: {line}");
            used.extend(path.split(|c: char| !c.is_alphanumeric() && c != '_').next());
        }
    }
    used
}

/// Checks the files under `path`, which is `depth` modules below the crate's root.
fn check(path: &Path, depth: usize, forbidden: &[&str]) -> usize {
    if path.file_stem().is_some_and(|name| name == "tests") {
        return 0;
    }
    if path.is_dir() {
        let entries = path.read_dir().unwrap().map(|entry| entry.unwrap().path());
        let check = |entry: std::path::PathBuf| {
            check(&entry, depth + usize::from(!entry.ends_with("mod.rs")), forbidden)
        };
        return entries.map(check).sum();
    }
    let source = std::fs::read_to_string(path).unwrap();
    for used in modules_used(&source, depth) {
        assert!(!forbidden.contains(&used), "{} uses `{used}`, which is below it", path.display());
    }
    1
}

#[test]
fn each_module_uses_only_those_above_it() {
    let declarations = include_str!("../lib.rs").lines().filter_map(|line| {
        line.strip_prefix("pub ").unwrap_or(line).strip_prefix("mod ")?.strip_suffix(';')
    });
    let layers: Vec<_> = declarations.filter(|name| *name != "tests").collect();
    let mut files = 0;
    for (index, layer) in layers.iter().enumerate() {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("src").join(layer);
        let path = if folder.is_dir() { folder } else { folder.with_extension("rs") };
        files += check(&path, 1, &layers[index + 1..]);
    }
    assert!(files > 40, "only {files} files were checked");
}

#[test]
fn imports_are_found_however_they_are_written() {
    let source =
        "use crate::fleet::Link;\n// crate::a\nlet b = super::super::runtime::f(super::c);";
    assert_eq!(modules_used(source, 2), ["fleet", "runtime"]);
}
