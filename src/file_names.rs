//! Placeholders in the names of logs: `%p` is the process id, `%q{NAME}` an environment variable, and `%%` is `%`.

use std::path::{Path, PathBuf};

use regex_lite::{Captures, Regex};

fn edit(path: &Path, edit: impl FnOnce(&str) -> String) -> PathBuf {
    path.to_str().map_or_else(|| path.into(), |name| edit(name).into())
}

/// The file that this process writes.
pub fn expanded(pattern: &Path) -> PathBuf {
    let value = |found: &Captures| match &found[0] {
        "%%" => "%".into(),
        "%p" => std::process::id().to_string(),
        _ => std::env::var(&found[1]).unwrap_or_default(),
    };
    let placeholder = Regex::new(r"%[%p]|%q\{([^}]+)\}").expect("the pattern is valid");
    edit(pattern, |name| placeholder.replace_all(name, value).into())
}

/// The pattern that names just this file.
pub fn literal(path: &Path) -> PathBuf {
    edit(path, |name| name.replace('%', "%%"))
}

/// Whether all processes get the same file.
pub fn is_fixed(pattern: &Path) -> bool {
    let name = pattern.to_string_lossy().replace("%%", "");
    !name.contains("%p") && !name.contains("%q{")
}
