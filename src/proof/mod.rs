//! Decides on the host, from a launch's numbers, which accesses cannot go wrong.
//!
//! Each value becomes a linear form over unknowns such as thread indices and loop iterations. A form equals its value
//! only modulo the value's width, so wraparound needs no care until a value is compared, extended or divided; there the
//! form must first be shown to fit its type. Whatever cannot be shown becomes a new unknown, never an assumption.

mod arithmetic;
mod conditions;
mod evaluate;
mod form;
mod loops;
mod merge;
mod solver;
mod summary;
mod walk;

use std::ops::Range;

use rustc_hash::FxHashMap;
pub use summary::{SHAPE_INPUTS, Scalar, Summary};

use self::form::{Atom, Form};
use self::solver::{Scope, Solver};
use crate::analysis::SiteSet;
use crate::analysis::value::ValueId;

/// One launch, or a run of launches whose inputs change by fixed steps.
#[derive(Clone, Copy)]
pub struct Inputs<'i> {
    /// Grid, block, dynamic shared size, and then [`Summary::scalars`].
    pub values: &'i [i64],
    /// Also covers `values + n * steps` for each `n` up to the count.
    pub progression: Option<(&'i [i64], u32)>,
    /// For each of [`Summary::pointers`], the addresses that it may reach.
    pub bounds: &'i [Range<u64>],
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Verdict {
    /// Sites that the device must check. This is no finding: most will pass.
    pub unproved: SiteSet,
    /// For each pointer, a site that may use it.
    pub used_at: Vec<Option<usize>>,
    /// For each pointer, the lowest and highest address that an unproved site may reach through it.
    pub strays_to: Vec<Option<[i128; 2]>>,
}

impl Verdict {
    /// What holds for any launch.
    pub fn without_proof(summary: &Summary) -> Self {
        let strays_to = vec![None; summary.pointers.len()];
        Self { unproved: summary.open_sites.clone(), used_at: summary.first_uses.clone(), strays_to }
    }
}

/// Memory that proofs reuse, so that a launch allocates little.
#[derive(Default)]
pub struct Workspace {
    solver: Solver,
    /// Each value's form, with the scope whose facts it may rest on.
    memo: Vec<Option<(Scope, Form)>>,
    phis: Vec<Binding>,
    /// The scope on each block's first two outgoing edges; `None` where no thread can go.
    exits: Vec<[Option<Scope>; 2]>,
    /// For pointers merged from different buffers, with the scope in which that was worked out.
    merged_reaches: FxHashMap<ValueId, (Scope, walk::Reach)>,
    named: FxHashMap<Name, Atom>,
    quotients: FxHashMap<Atom, (Form, i64)>,
}

#[derive(Clone, Debug, Default)]
enum Binding {
    #[default]
    Unknown,
    /// Only one way into the block is possible.
    Same(ValueId),
    Form(Form),
}

/// Unknowns that mean the same wherever they are met.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Name {
    Value(ValueId),
    Symbol(usize),
    Window(crate::ptx::Space),
    Lane,
    Quotient(Form, i64),
    Wrapped(Form, u8, bool),
}

struct Prover<'p> {
    summary: &'p Summary,
    inputs: Inputs<'p>,
    work: &'p mut Workspace,
    /// Which launch of the progression this is.
    launch: Option<Atom>,
    /// Block indices, then thread indices.
    indices: [Form; 6],
    verdict: Verdict,
    /// False in a pass that only works out what follows a loop.
    is_checking: bool,
    nesting: u32,
}

pub fn prove(summary: &Summary, inputs: Inputs, work: &mut Workspace) -> Verdict {
    let verdict = Verdict {
        unproved: SiteSet::with_capacity(summary.open_sites.len()),
        used_at: vec![None; summary.pointers.len()],
        strays_to: vec![None; summary.pointers.len()],
    };
    let values = &summary.facts.ssa.values;
    work.solver.reset();
    work.merged_reaches.clear();
    work.named.clear();
    work.quotients.clear();
    work.memo.clear();
    work.memo.resize(values.count(), None);
    work.phis.clear();
    work.phis.resize(values.phis.len(), Binding::Unknown);
    work.exits.clear();
    work.exits.resize(summary.blocks.len(), [None; 2]);
    let mut prover = Prover {
        summary,
        inputs,
        work,
        launch: None,
        indices: Default::default(),
        verdict,
        is_checking: true,
        nesting: 0,
    };
    if prover.run().is_some() { prover.verdict } else { Verdict::without_proof(summary) }
}
