//! One kernel with everything it calls and names, resolved across modules and flattened out of PTX's scopes.

mod contraction;
mod instruction;
mod link;
mod location;
mod lower;
mod operands;
mod reductions;

use std::borrow::Cow;
use std::ops::Range;
use std::rc::Rc;

pub use instruction::{Effect, Instruction, Operand};
pub use location::Location;
use serde::{Deserialize, Serialize};

use crate::ptx::{Declaration, FunctionText, Module, Space, SyntaxError};

pub type Register = usize;
pub type Label = usize;
pub type SymbolId = usize;

pub struct Program<'a> {
    /// The module that holds the kernel.
    pub module: &'a Module,
    /// The highest PTX version among the modules that contribute.
    pub version: (u32, u32),
    /// The kernel first, then what it calls.
    pub functions: Vec<Function<'a>>,
    pub symbols: Vec<Symbol<'a>>,
}

impl Program<'_> {
    /// Whether any instruction has one of these names.
    pub fn uses(&self, names: &[&str]) -> bool {
        let mut instructions =
            self.functions.iter().flat_map(|function| function.instructions(0..function.lines.len()));
        instructions.any(|(_, instruction)| names.contains(&instruction.name()))
    }
}

pub struct Function<'a> {
    pub text: FunctionText<'a>,
    pub symbol: SymbolId,
    pub registers: Vec<RegisterInfo<'a>>,
    /// Variables and call arguments declared anywhere in the body.
    pub locals: Vec<SymbolId>,
    pub lines: Vec<Line<'a>>,
    pub label_count: usize,
}

impl<'a> Function<'a> {
    /// The instructions among `lines`, each with its line.
    pub fn instructions(&self, lines: Range<usize>) -> impl DoubleEndedIterator<Item = (usize, &Instruction<'a>)> {
        lines.filter_map(|index| Some((index, self.instruction(index)?)))
    }

    pub fn instruction(&self, line: usize) -> Option<&Instruction<'a>> {
        match &self.lines[line] {
            Line::Instruction(instruction) => Some(instruction),
            _ => None,
        }
    }
}

pub struct RegisterInfo<'a> {
    /// Unique in the function.
    pub name: Cow<'a, str>,
    /// Shared by a family such as `%r<8>`.
    pub declaration: Rc<Declaration<'a>>,
    /// Declared in the function's head, not in its body.
    pub is_parameter: bool,
}

pub enum Line<'a> {
    Label(Label),
    Instruction(Instruction<'a>),
    Pragma(&'a str),
}

pub struct Symbol<'a> {
    /// Unique in the program, except for parameters.
    pub name: Cow<'a, str>,
    pub kind: SymbolKind<'a>,
}

pub enum SymbolKind<'a> {
    ModuleVariable(Declaration<'a>),
    /// A variable or call argument declared in a body.
    Local(Declaration<'a>),
    /// By position in the function's head.
    Parameter(usize),
    ReturnValue,
    /// By position in [`Program::functions`].
    Function(usize),
    /// A function that the driver provides, with its declaration.
    Builtin(&'a str),
}

impl<'a> Symbol<'a> {
    /// The declaration, if this is a variable in addressable memory.
    pub fn variable(&self) -> Option<&Declaration<'a>> {
        match &self.kind {
            SymbolKind::ModuleVariable(variable) | SymbolKind::Local(variable) if variable.space != Space::Param => {
                Some(variable)
            }
            _ => None,
        }
    }
}

/// Why a kernel cannot be rewritten.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
pub enum Unsupported {
    #[error("{0}")]
    Syntax(#[from] SyntaxError),
    #[error("its PTX is not in the image")]
    Missing,
    #[error("it needs `{0}`, which has no PTX")]
    Undefined(String),
    #[error("it uses function pointers or virtual calls, whose values are private to the original module")]
    FunctionPointers,
    #[error("it launches child grids")]
    ChildGrids,
    #[error("it uses the texture or surface reference `{0}`")]
    TextureReference(String),
    #[error("it holds a global or constant address in 32 bits")]
    ShortPointers,
    #[error("it already has cuguard's checks")]
    AlreadyRewritten,
    #[error("its parameters leave no room for cuguard's")]
    ParametersFull,
    #[error("it has too many unproved accesses to compile checks for in reasonable time")]
    TooManyChecks,
}
