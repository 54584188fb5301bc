//! Rewrites a kernel with checks on the given sites.
//!
//! Checks share their branches. Where a failed one can only be a bug, the thread is stopped. Otherwise an exact copy
//! repeats the run of loads, and asks the slow path about each access. Innermost loops get a second copy without the
//! checks that one test of their whole range makes needless.

pub mod abi;
mod bounds;
mod checks;
mod copies;
mod emit;
mod exact;
mod gates;
mod hints;
mod hoist;
mod links;
mod lookups;
mod print;
mod runs;
mod segments;
mod stages;
mod stop;
mod unbranched;
mod values;
mod writer;

use std::collections::BTreeMap;
use std::fmt::{self, Write};

use serde::{Deserialize, Serialize};

use self::abi::{ARGUMENT_HEADER_WORDS, Bounds, CONSTANTS, Constants, HITS, Leeway, WORDS_PER_POINTER};
use self::emit::{Emitter, Written};
pub use self::gates::Gate;
use crate::analysis::{Analysis, SiteSet};
use crate::program::{Program, Symbol, SymbolId, SymbolKind, Unsupported};
use crate::ptx::{Declaration, Space};

/// The oldest PTX in which all that checks use exists.
const MIN_VERSION: (u32, u32) = (6, 0);
/// Each builtin that a rewritten kernel calls through cuguard's own function.
const STAND_INS: [(&str, &str); 2] =
    [("malloc", include_str!("../../kernels/malloc.ptx")), ("free", include_str!("../../kernels/free.ptx"))];

/// What holds for every pointer argument that a checked site uses. Each implies those before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Pointers {
    #[default]
    Any,
    /// It has no leeway.
    Exact,
    /// Its bounds start at it, and the upper half of the address is the same all through them.
    Starts,
}

impl Pointers {
    pub fn of(pointer: u64, Bounds { range, leeway }: &Bounds) -> Self {
        match leeway {
            Leeway::None if range.is_empty() || (pointer == range.start && pointer >> 32 == range.end >> 32) => {
                Self::Starts
            }
            Leeway::None => Self::Exact,
            _ => Self::Any,
        }
    }
}

/// What a rewritten kernel may take for granted. Where a failed check can only be a bug and the program will be stopped,
/// the thread records it and exits, which takes far fewer registers than deciding.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Policy {
    /// The program is stopped at its first bad access.
    pub halts: bool,
    pub pointers: Pointers,
    /// Left alone, ptxas gives the slow path registers that cost every thread its occupancy.
    pub max_registers: Option<u32>,
    /// There are too few threads to hide each other's waits, and so registers to spare.
    pub is_for_small_grid: bool,
    /// Lets ptxas fit the slow path's registers around the kernel's. That is faster than standard calls, but ptxas
    /// gives up on it in some kernels that keep many predicates alive.
    pub has_tailored_calls: bool,
}

/// What all the functions of one rewritten kernel share.
struct Unit<'u, 'a> {
    program: &'u Program<'a>,
    analysis: &'u Analysis,
    checked: &'u SiteSet,
    policy: Policy,
    uses_heap: bool,
    /// Sorted.
    variables: Vec<SymbolId>,
    passed_pointers: usize,
    /// In words.
    room_for_gates: usize,
}

/// Where each parameter starts, and last where they end.
pub fn parameter_offsets(parameters: &[Declaration]) -> Vec<u64> {
    let mut end = 0u64;
    let mut place = |parameter: &Declaration| {
        let start = end.next_multiple_of(parameter.align);
        end = start + parameter.size.unwrap_or(0);
        start
    };
    let mut offsets: Vec<_> = parameters.iter().map(&mut place).collect();
    offsets.push(end);
    offsets
}

/// Heap blocks only have bounds if every kernel that makes or frees one is rewritten.
pub fn uses_heap(program: &Program) -> bool {
    program.symbols.iter().any(|symbol| stand_in(symbol).is_some())
}

fn stand_in(symbol: &Symbol) -> Option<&'static str> {
    let found =
        STAND_INS.iter().find(|(name, _)| matches!(symbol.kind, SymbolKind::Builtin(_)) && symbol.name == *name);
    found.map(|(_, source)| *source)
}

/// Strings and tables that the compiler made are read-only, so a copy serves.
fn is_shared_with_original(variable: &Declaration) -> bool {
    let is_generated = ["$str", "__cudart_", "__unnamed_", "__const_$", "__const.", "__PRETTY_", "__func__"];
    let is_copied =
        is_generated.iter().any(|prefix| variable.name.starts_with(prefix)) && !variable.suffix.contains('(');
    variable.space == Space::Const || (variable.space == Space::Global && !is_copied)
}

/// How many words fit beside the kernel's own parameters and cuguard's header, if that does.
pub fn spare_words(program: &Program) -> Result<usize, Unsupported> {
    let parameters = &program.functions[0].text.parameters;
    if parameters.iter().any(|parameter| parameter.name == "__cuguard_arguments") {
        return Err(Unsupported::AlreadyRewritten);
    }
    let limit: u64 = if program.version >= (8, 1) && program.module.architecture() >= 70 { 32764 } else { 4096 };
    let used = parameter_offsets(parameters).pop().unwrap_or(0).next_multiple_of(8);
    let words = (limit.saturating_sub(used) / 8) as usize;
    words.checked_sub(ARGUMENT_HEADER_WORDS).ok_or(Unsupported::ParametersFull)
}

/// A module that holds a rewritten kernel.
#[derive(Default, Serialize, Deserialize)]
pub struct Rewritten {
    version: (u32, u32),
    /// The architecture and its name.
    target: (u32, String),
    /// What follows the slow path once: the driver's functions with any stand-ins, by name.
    builtins: BTreeMap<String, String>,
    /// The declarations, and then each function.
    parts: Vec<String>,
    sites: usize,
    /// The original module's variables, whose addresses the rewritten one takes from its constants.
    pub variables: Vec<String>,
    /// How many of the kernel's pointer parameters have their bounds passed.
    pub passed_pointers: usize,
    /// What follows those bounds.
    pub gates: Vec<Gate>,
    /// Whether it searches the table of buffers even when no pointer has leeway.
    pub looks_up: bool,
}

impl Rewritten {
    pub fn of(program: &Program, analysis: &Analysis, checked: &SiteSet, policy: Policy) -> Result<Self, Unsupported> {
        let is_shared = |&symbol: &SymbolId| program.symbols[symbol].variable().is_some_and(is_shared_with_original);
        let spare_words = spare_words(program)?;
        let passed_pointers = analysis.pointer_parameters[0].len().min(spare_words / WORDS_PER_POINTER);
        let unit = Unit {
            program,
            analysis,
            checked,
            policy,
            uses_heap: uses_heap(program),
            variables: (0..program.symbols.len()).filter(is_shared).collect(),
            passed_pointers,
            room_for_gates: gates::MAX_GATE_WORDS.min(spare_words - WORDS_PER_POINTER * passed_pointers),
        };
        let variables = unit.variables.iter().filter_map(|&symbol| program.symbols[symbol].variable());
        let mut own = Self {
            version: program.version,
            target: (program.module.architecture(), program.module.target.clone()),
            parts: vec![unit.declarations()],
            sites: analysis.sites.len(),
            variables: variables.map(|variable| variable.name.into()).collect(),
            passed_pointers,
            ..Self::default()
        };
        for index in (0..program.functions.len()).rev() {
            let Written { ptx, looks_up, gates } = Emitter::new(&unit, index).run()?;
            own.parts.push(ptx);
            (own.looks_up, own.gates) = (own.looks_up | looks_up, gates);
        }
        if !policy.has_tailored_calls {
            // A function whose address is taken gets standard calls.
            let taken =
                ".visible .global .u64 __cuguard_taken[3] = {__cuguard_decide, __cuguard_find, __cuguard_stop};\n";
            own.builtins.insert(String::new(), taken.into());
        }
        for symbol in &program.symbols {
            if let SymbolKind::Builtin(head) = symbol.kind {
                own.builtins
                    .insert(symbol.name.to_string(), format!("{head}\n{}", stand_in(symbol).unwrap_or_default()));
            }
        }
        Ok(own)
    }

    /// One module with the kernels of both, whose symbols must have distinct names. It assembles, but is only for reading:
    /// each kernel still numbers its sites and variables from zero.
    pub fn join(mut self, other: Self) -> Self {
        self.parts.extend(other.parts);
        self.builtins.extend(other.builtins);
        self.variables.extend(other.variables);
        let (version, target) = (self.version.max(other.version), self.target.max(other.target));
        Self { version, target, sites: self.sites.max(other.sites), ..self }
    }
}

/// The module's PTX.
impl fmt::Display for Rewritten {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ((major, minor), (architecture, target)) = (self.version.max(MIN_VERSION), &self.target);
        writeln!(out, ".version {major}.{minor}\n.target {target}\n.address_size 64\n")?;
        writeln!(out, ".visible .const .align 8 .u64 {CONSTANTS}[{}];", Constants::WORDS + self.variables.len())?;
        writeln!(out, ".visible .global .align 8 .u64 {HITS}[{}];\n", self.sites.max(1))?;
        let mut runtime =
            [include_str!("../../kernels/runtime.ptx")].into_iter().chain(self.builtins.values().map(String::as_str));
        runtime.try_for_each(|source| out.write_str(&abi::runtime(source, *architecture)))?;
        writeln!(out)?;
        self.parts.iter().try_for_each(|part| out.write_str(part))
    }
}

impl Unit<'_, '_> {
    fn declarations(&self) -> String {
        let (symbols, mut ptx) = (&self.program.symbols, String::new());
        // In source order, shared variables get the layout, and so the lucky alignments, that they had.
        let mut variables: Vec<_> =
            (0..symbols.len()).filter(|&id| matches!(symbols[id].kind, SymbolKind::ModuleVariable(_))).collect();
        variables.sort_by_key(|&id| symbols[id].variable().map(|variable| variable.name.as_ptr()));
        variables.into_iter().for_each(|id| self.declare(id, &mut ptx));
        (1..self.program.functions.len()).for_each(|index| _ = writeln!(ptx, "{};", self.head(index, &[])));
        ptx
    }

    fn declare(&self, symbol: SymbolId, ptx: &mut String) {
        let Symbol { name, kind } = &self.program.symbols[symbol];
        if let (SymbolKind::ModuleVariable(declared) | SymbolKind::Local(declared), None) =
            (kind, self.constant_of(symbol))
        {
            _ = writeln!(ptx, "{} {name}{};", declared.prefix, declared.suffix);
        }
    }

    /// Where among the constants a variable's address is, if it lives in the original module.
    fn constant_of(&self, symbol: SymbolId) -> Option<usize> {
        self.variables.binary_search(&symbol).ok().map(|position| 8 * (Constants::WORDS + position))
    }

    /// The function's head, with cuguard's parameters after its own.
    fn head(&self, index: usize, gates: &[Gate]) -> String {
        let function = &self.program.functions[index];
        let list = |declared: &[Declaration]| -> Vec<String> {
            declared.iter().map(|each| format!("{} {}{}", each.prefix, each.name, each.suffix)).collect()
        };
        let mut parameters = list(&function.text.parameters);
        let kind = if index == 0 {
            let words = ARGUMENT_HEADER_WORDS + WORDS_PER_POINTER * self.passed_pointers + gates::words(gates);
            parameters.push(format!(".param .align 8 .b8 __cuguard_arguments[{}]", 8 * words));
            ".visible .entry".into()
        } else {
            parameters.push(format!(".reg .b32 {}, .reg .b64 %cg_launch, .reg .b64 %cg_table", abi::QUERY));
            let pointers = 0..self.analysis.pointer_parameters[index].len();
            parameters.extend(
                pointers.map(|n| format!(".reg .b64 %cg_low{n}, .reg .b64 %cg_high{n}, .reg .b32 %cg_leeway{n}")),
            );
            match &function.text.returns[..] {
                [] => ".func".into(),
                returns => format!(".func ({})", list(returns).join(", ")),
            }
        };
        let name = &self.program.symbols[function.symbol].name;
        let directives = function.text.directives;
        // A kernel that has set its own limit may depend on it, as `setmaxnreg` does.
        let has_limit = [".maxnreg", ".minnctapersm"].iter().any(|own| directives.contains(own));
        let limit =
            self.policy.max_registers.filter(|_| index == 0 && !has_limit).map(|count| format!(" .maxnreg {count}"));
        format!("{kind} {name}(\n\t{}\n) {directives}{}", parameters.join(",\n\t"), limit.unwrap_or_default())
    }
}
