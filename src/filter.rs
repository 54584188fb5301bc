//! Which kernels get checks, and which findings are wanted.

use std::str::FromStr;

use clap::ValueEnum;

use crate::finding::{Finding, Kind};

/// `kne=NAME` for a whole mangled name, `regex=PATTERN`, or a part of the name, bare or after `kns=`.
#[derive(Clone, Debug)]
pub struct KernelFilter(regex_lite::Regex);

impl FromStr for KernelFilter {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let pattern = match text.split_once('=') {
            Some(("kne" | "kernel_name", name)) => format!("^{}$", regex_lite::escape(name)),
            Some(("kns" | "kernel_substring", part)) => regex_lite::escape(part),
            Some(("regex", pattern)) => pattern.into(),
            Some((key, _)) => return Err(format!("`{key}` is not kne, kns or regex")),
            None => regex_lite::escape(text),
        };
        regex_lite::Regex::new(&pattern).map(Self).map_err(|error| error.to_string())
    }
}

impl KernelFilter {
    pub fn matches(&self, mangled: &str) -> bool {
        self.0.is_match(mangled)
    }
}

/// `kind=KIND,kernel=PART,file=PART`: hides the findings that match all the keys given.
#[derive(Clone, Debug, Default)]
pub struct Suppression {
    kind: Option<Kind>,
    kernel: Option<String>,
    file: Option<String>,
}

impl FromStr for Suppression {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut suppression = Self::default();
        for part in text.split(',') {
            match part.trim().split_once('=').filter(|(_, value)| !value.is_empty()) {
                Some(("kind", kind)) => {
                    suppression.kind = Some(
                        <Kind as ValueEnum>::from_str(kind, true)
                            .map_err(|_| format!("`{kind}` is no kind of finding"))?,
                    )
                }
                Some(("kernel", part)) => suppression.kernel = Some(part.into()),
                Some(("file", part)) => suppression.file = Some(part.into()),
                _ => return Err(format!("expected kind=, kernel= or file= with a value, found `{part}`")),
            }
        }
        Ok(suppression)
    }
}

impl Suppression {
    pub fn hides(&self, finding: &Finding) -> bool {
        let holds = |text: &Option<String>, part: &Option<String>| {
            part.as_ref().is_none_or(|part| text.as_ref().is_some_and(|text| text.contains(part)))
        };
        self.kind.is_none_or(|kind| kind == finding.kind)
            && holds(&finding.kernel, &self.kernel)
            && holds(&finding.file, &self.file)
    }
}
