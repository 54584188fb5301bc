//! What outlives the analysis about each access: its place in the source and what it is checked against.

use std::collections::BTreeSet;

use fixedbitset::FixedBitSet;
use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::access::{Access, Direction};
use super::origin::Window;
use super::value::{Value, ValueId};
use super::{Analysis, FunctionFacts};
use crate::program::{Function, Instruction, Program, SymbolKind};
use crate::ptx::Space;
use crate::source::Place;

pub type SiteSet = FixedBitSet;

/// Eight bytes of a parameter that hold a pointer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PointerParameter {
    pub index: usize,
    pub offset: u32,
}

/// What an access is checked against.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Guarded {
    Argument(PointerParameter),
    /// By its name in the PTX.
    Variable {
        name: String,
        space: Space,
        is_dynamic: bool,
    },
    /// Bounds that travel with the pointer at run time.
    Travelling,
    /// The origin is unknown, so any buffer, or any of the block's shared memory, will do.
    Anything,
    /// Local memory reached through a pointer of unknown origin has no known bounds.
    Nothing,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Site {
    pub place: Option<Place>,
    pub direction: Direction,
    pub space: Space,
    pub align: u32,
    pub guarded: Guarded,
    /// Otherwise it lies at a fixed place inside a variable, or has no bounds to check.
    pub needs_check: bool,
}

pub(super) fn place(function: &Function, line: usize) -> Option<Place> {
    let location = function.instruction(line)?.location?;
    Some(Place { file: location.file.into(), line: location.line })
}

/// The start of an opcode, which says enough and keeps lists of them short.
fn family(instruction: &Instruction) -> String {
    let words = if instruction.has("tensor") { 4 } else { 2 };
    Vec::from_iter(instruction.opcode.split('.').take(words)).join(".")
}

impl Site {
    pub(super) fn describe(program: &Program, function: usize, facts: &FunctionFacts, access: &Access) -> Self {
        let root = facts.origins.of(access.address, access.space.into()).map(|origin| origin.root);
        let guarded = match root.map(|root| facts.ssa.values[facts.beneath(root)].value) {
            Some(Value::Parameter { index, offset }) if function == 0 => {
                Guarded::Argument(PointerParameter { index, offset })
            }
            Some(Value::Object { .. }) => {
                Guarded::Variable { name: String::new(), space: Space::Local, is_dynamic: false }
            }
            Some(Value::Symbol(symbol)) if let Some(variable) = program.symbols[symbol].variable() => {
                Guarded::Variable { name: variable.name.into(), space: variable.space, is_dynamic: variable.is_extern }
            }
            Some(_) => Guarded::Travelling,
            None if access.space == Space::Local => Guarded::Nothing,
            None => Guarded::Anything,
        };
        let needs_check = guarded != Guarded::Nothing && !is_fixed_inside(program, facts, access);
        let Access { direction, space, align, .. } = *access;
        Self { place: place(&program.functions[function], access.line), direction, space, align, guarded, needs_check }
    }
}

/// The access covers `offset..offset + size` of a variable, for a constant `offset` and `size`. It is inside exactly
/// when `0 <= offset` and `offset + size <= length`, and aligned when both the variable and `offset` are.
fn is_fixed_inside(program: &Program, facts: &FunctionFacts, access: &Access) -> bool {
    let values = &facts.ssa.values;
    let (mut address, mut offset, mut fits) = (access.address, 0i128, true);
    let Some(size) = values.as_constant(access.size) else { return false };
    let within = |offset: i128, length: u64| offset >= 0 && offset + i128::from(size) <= i128::from(length);
    loop {
        let (base, added) = values.base_and_offset(address);
        offset += i128::from(added);
        address = match values[base].value {
            Value::Convert { address, .. } => address,
            Value::Object { address, size } => {
                fits &= within(offset, size);
                address
            }
            Value::Symbol(symbol) if let Some(variable) = program.symbols[symbol].variable() => {
                let align = u64::from(access.align);
                let is_aligned = variable.align >= align && offset % i128::from(align) == 0;
                return fits && is_aligned && variable.size.is_some_and(|length| within(offset, length));
            }
            _ => return false,
        };
    }
}

impl FunctionFacts {
    /// The root that a converted or remapped root stands for.
    pub fn beneath(&self, mut root: ValueId) -> ValueId {
        while let Value::Convert { address, .. } | Value::Remap { address, .. } = self.ssa.values[root].value
            && let Some(inner) = self.origins.root(address)
        {
            root = inner;
        }
        root
    }

    /// Which of the function's pointer parameters, sorted, `root` is.
    pub fn position_among(&self, pointers: &[PointerParameter], root: ValueId) -> Option<usize> {
        let Value::Parameter { index, offset } = self.ssa.values[root].value else { return None };
        pointers.binary_search(&PointerParameter { index, offset }).ok()
    }

    /// Whether `value` is certainly `root` plus a multiple of `align`.
    pub fn keeps_alignment(&self, value: ValueId, root: ValueId, align: u32) -> bool {
        self.multiple_of(value, root, align.into(), &mut 64) == Some(1)
    }

    /// The `n` for which `value` is `n * root` plus a multiple of `align`, if a short search shows one.
    fn multiple_of(&self, value: ValueId, root: ValueId, align: i64, fuel: &mut u32) -> Option<i64> {
        let values = &self.ssa.values;
        *fuel = fuel.checked_sub(1)?;
        let (form, mut sum) = (self.forms.get(value).filter(|form| form.constant % align == 0)?, 0i64);
        for &(term, factor) in &form.terms {
            let inner = match values[term].value {
                _ if term == root => 1,
                _ if factor % align == 0 => 0,
                Value::Extend { value, .. } => self.multiple_of(value, root, align, fuel)?,
                // A counter is its first value, on the one edge from outside, plus steps.
                Value::Phi(phi) if let (Some(step), &[first, _]) = (self.steps[phi], &values.phis[phi].inputs[..]) => {
                    let is_even = values
                        .as_constant(step)
                        .map_or_else(|| self.multiple_of(step, root, align, fuel) == Some(0), |step| step % align == 0);
                    self.multiple_of(first, root, align, fuel).filter(|_| is_even)?
                }
                _ => return None,
            };
            sum = sum.checked_add(inner.checked_mul(factor)?)?;
        }
        Some(sum)
    }

    /// The roots that a root's bounds are taken from.
    pub fn sources(&self, root: ValueId) -> SmallVec<[ValueId; 2]> {
        let inputs = match &self.ssa.values[root].value {
            Value::Phi(phi) => &self.ssa.values.phis[*phi].inputs[..],
            Value::Select { yes, no, .. } => &[*yes, *no],
            Value::Convert { address, .. } | Value::Remap { address, .. } => std::slice::from_ref(address),
            _ => &[],
        };
        inputs.iter().filter_map(|&input| self.origins.root(input)).collect()
    }

    /// The given roots and, transitively, their sources.
    pub fn with_sources(&self, roots: impl IntoIterator<Item = ValueId>) -> FxHashSet<ValueId> {
        let (mut found, mut pending) = (FxHashSet::default(), Vec::from_iter(roots));
        while let Some(root) = pending.pop() {
            if found.insert(root) {
                pending.extend(self.sources(root));
            }
        }
        found
    }

    /// The roots of what this function passes for its callees' pointer parameters.
    pub fn passed_roots(&self, pointer_parameters: &[Vec<PointerParameter>]) -> Vec<ValueId> {
        let passed = self.ssa.calls.iter().flat_map(|call| {
            pointer_parameters[call.callee]
                .iter()
                .filter_map(|pointer| call.arguments.get(&(pointer.index, pointer.offset)))
        });
        passed.filter_map(|&argument| self.origins.of(argument, Window::Flat)).map(|origin| origin.root).collect()
    }
}

pub(super) fn pointer_parameters(functions: &[FunctionFacts]) -> Vec<Vec<PointerParameter>> {
    let mut lists = vec![Vec::new(); functions.len()];
    let mut changed = true;
    // Callees mostly come after their callers, so going backwards settles all but recursion in one round.
    while std::mem::take(&mut changed) {
        for (index, facts) in functions.iter().enumerate().rev() {
            let accessed =
                facts.ssa.accesses.iter().filter_map(|each| facts.origins.of(each.address, each.space.into()));
            let roots = facts.with_sources(accessed.map(|origin| origin.root).chain(facts.passed_roots(&lists)));
            let parameters = roots.into_iter().filter_map(|root| match facts.ssa.values[root].value {
                Value::Parameter { index, offset } => Some(PointerParameter { index, offset }),
                _ => None,
            });
            let list = Vec::from_iter(BTreeSet::from_iter(parameters));
            changed |= index != 0 && list != lists[index];
            lists[index] = list;
        }
    }
    lists
}

/// Counts of memory accesses in PTX.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Coverage {
    pub accesses: usize,
    pub checked: usize,
    pub against_own_buffer: usize,
}

impl std::ops::AddAssign for Coverage {
    fn add_assign(&mut self, other: Self) {
        self.accesses += other.accesses;
        self.checked += other.checked;
        self.against_own_buffer += other.against_own_buffer;
    }
}

impl Analysis {
    pub fn coverage(&self) -> Coverage {
        let count = |excluded: &[Guarded]| self.sites.iter().filter(|site| !excluded.contains(&site.guarded)).count();
        Coverage {
            accesses: self.sites.len() + self.functions.iter().map(|facts| facts.ssa.unchecked.len()).sum::<usize>(),
            checked: count(&[Guarded::Nothing]),
            against_own_buffer: count(&[Guarded::Nothing, Guarded::Anything]),
        }
    }

    /// The memory instructions that get no check, sorted.
    pub fn unchecked_opcodes(&self, program: &Program) -> Vec<String> {
        let mut opcodes = BTreeSet::new();
        for (facts, function) in self.functions.iter().zip(&program.functions) {
            let accesses = facts.ssa.accesses.iter().zip(&self.sites[facts.first_site..]);
            let unbounded =
                accesses.filter(|(_, site)| site.guarded == Guarded::Nothing).map(|(access, _)| &access.line);
            opcodes.extend(
                unbounded.chain(&facts.ssa.unchecked).filter_map(|&line| function.instruction(line).map(family)),
            );
        }
        opcodes.into_iter().collect()
    }

    pub fn is_recursive(&self) -> bool {
        let calls = (0u32..)
            .zip(&self.functions)
            .flat_map(|(caller, facts)| facts.ssa.calls.iter().map(move |call| (caller, call.callee as u32)));
        petgraph::algo::toposort(&petgraph::graph::DiGraph::<(), ()>::from_edges(calls), None).is_err()
    }

    pub fn sites_needing_checks(&self) -> SiteSet {
        let mut set = SiteSet::with_capacity(self.sites.len());
        set.extend(self.sites.iter().enumerate().filter(|(_, site)| site.needs_check).map(|(index, _)| index));
        set
    }

    /// Whether a launch can still kill the context once all its sites are proved or checked.
    pub fn may_fault(&self, program: &Program) -> bool {
        let coverage = self.coverage();
        coverage.checked < coverage.accesses
            || program.symbols.iter().any(|symbol| matches!(symbol.kind, SymbolKind::Builtin(_)))
            || program.functions.len() > 1
            || program.uses(&["trap", "brkpt"])
    }
}
