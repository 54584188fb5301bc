//! PTX syntax: lossless splitting into statements, and an index of a module's top level.

mod declaration;
mod module;
mod statement;
mod token;

pub use declaration::{Declaration, Space, type_bits};
pub use module::{FunctionText, Item, Module};
use serde::{Deserialize, Serialize};
pub use statement::{Kind, Statement, Statements};
pub use token::{Cursor, Token};

/// Text that is not PTX as cuguard knows it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("PTX line {line}: {problem}")]
#[derive(Serialize, Deserialize)]
pub struct SyntaxError {
    pub line: usize,
    pub problem: String,
}

impl SyntaxError {
    /// `place` must be a slice of `source`.
    pub fn at(source: &str, place: &str, problem: impl Into<String>) -> Self {
        let before = &source.as_bytes()[..offset_in(source, place)];
        Self { line: memchr::memchr_iter(b'\n', before).count() + 1, problem: problem.into() }
    }
}

fn offset_in(source: &str, slice: &str) -> usize {
    slice.as_ptr().addr() - source.as_ptr().addr()
}
