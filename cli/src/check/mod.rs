//! `tidegate check`: validates every config in a file with the module's own code.

mod explain;
mod find;
mod hint;
mod text;
mod warn;

use crate::words::printable;
use anyhow::{Result, anyhow};
use find::Found;
use std::path::Path;
use text::{Fault, Text};
use tidegate::config::{Config, Role};
use tidegate::request::digest::SECRET_VARIABLE;

/// A description or an error for each config in the file.
pub fn file(path: &Path) -> Vec<Result<String>> {
    let at = |line: Option<usize>| match line {
        Some(line) => format!("{}:{line}", path.display()),
        None => path.display().to_string(),
    };
    let refusal = |fault: Fault| anyhow!("{}: {}", at(fault.line), fault.message);
    let configs = crate::read_text(path)
        .map_err(|error| Fault::new(None, error))
        .and_then(|text| find::configs(Text::new(text), path));
    let mut chains = warn::Chains::default();
    match configs {
        Ok(configs) => (configs.iter())
            .map(|found| {
                let lines = describe(found, &mut chains).map_err(refusal)?;
                let lines: Vec<_> = lines.iter().map(|line| printable(line)).collect();
                Ok(format!("{}: {}", at(found.line()), lines.join("\n  ")))
            })
            .collect(),
        Err(fault) => vec![Err(refusal(fault))],
    }
}

fn describe(found: &Found, chains: &mut warn::Chains) -> Result<Vec<String>, Fault> {
    if found.plugin.as_ref().is_some_and(|plugin| !plugin.is_ours) {
        return Ok(vec!["skipped: this plugin never mentions tidegate".into()]);
    }
    let json = found.json.as_ref().map_err(Fault::clone)?;
    let is_native = found.plugin.as_ref().is_some_and(|plugin| plugin.is_native);
    let runnable = |config| match is_native {
        true => tidegate::runtime::native::check_readable(&config).map(|()| config),
        false => Ok(config),
    };
    let config = Config::parse(json.as_bytes()).and_then(runnable).map_err(|error| {
        let line = found.line_of(&error);
        let pasted = if json.contains('\u{a0}') { "; the config has a no-break space" } else { "" };
        Fault::new(line, format!("{}{pasted}", hint::improve(error, json)))
    })?;
    let mut lines = vec!["valid".into()];
    lines.extend(explain::config(&config));
    if let Some(field) = config.needs_secret() {
        let needs = format!("needs {SECRET_VARIABLE} in the VM's environment");
        if found.plugin.as_ref().is_some_and(|plugin| !plugin.has_secret) {
            let message = format!("{field}: {needs}, and this plugin does not pass it");
            return Err(Fault::new(found.line_of_field(&field), message));
        }
        lines.push(format!("`{field}` {needs}; the module refuses the config without it."));
    }
    if config.role == Role::Filter {
        let warnings = warn::config(&config, found).into_iter().chain(chains.add(&config, found));
        lines.extend(warnings.map(|warning| format!("warning: {warning}")));
    }
    Ok(lines)
}
