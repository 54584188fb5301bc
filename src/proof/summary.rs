//! What a proof needs to know about a kernel, worked out once.

use std::ops::Range;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use crate::analysis::affine::is_invariant;
use crate::analysis::flow::LoopId;
use crate::analysis::value::{Op, Relation, Value, ValueId};
use crate::analysis::{Analysis, FunctionFacts, PointerParameter, SiteSet};
use crate::program::{Program, SymbolKind};

/// Grid, block and dynamic shared size come first among a launch's inputs; the scalars follow.
pub const SHAPE_INPUTS: usize = 7;

/// Bytes of a parameter that addresses or branches depend on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Scalar {
    pub index: usize,
    pub offset: u32,
    pub bytes: u8,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Extent {
    /// `None` for dynamic shared memory.
    pub size: Option<u64>,
    pub align: u64,
    /// Its addresses fit 24 bits.
    pub is_windowed: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct BlockSummary {
    /// Only those that addresses or branches depend on.
    pub phis: Vec<usize>,
    pub accesses: Range<usize>,
    pub calls: Range<usize>,
    /// Some access or call can follow this block's end.
    pub leads_to_access: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct LoopSummary {
    /// Comparisons that are true whenever the loop goes round again.
    pub continues_if: Vec<(Relation, ValueId, ValueId)>,
    /// Header phis such as `s >>= 1` that depend on nothing else in the loop, and that end it.
    pub recurrences: Vec<usize>,
}

#[derive(Serialize, Deserialize)]
pub struct Summary {
    pub(super) facts: FunctionFacts,
    /// For each value, the bits that it can have.
    pub(super) ones: Vec<u64>,
    pub(super) symbols: Vec<Option<Extent>>,
    pub(super) blocks: Vec<BlockSummary>,
    pub(super) loops: Vec<LoopSummary>,
    /// The position among the inputs of each parameter node.
    pub(super) input_of: FxHashMap<ValueId, usize>,
    /// For each function, the sites needing checks that calling it can reach.
    pub(super) reached_by_call: Vec<SiteSet>,
    /// For each pointer, the kernel's first site that goes through it.
    pub(super) first_uses: Vec<Option<usize>>,
    /// Sites that the analysis alone could not settle.
    pub open_sites: SiteSet,
    pub scalars: Vec<Scalar>,
    /// Each with its position among the inputs.
    pub pointers: Vec<(PointerParameter, usize)>,
    /// Each 64-bit argument that is added to a pointer: the pointer, the argument's input, and its scale in bytes.
    pub displacements: Vec<(usize, usize, i64)>,
}

impl Summary {
    /// Whether the input at `position` has a say in which buffers the launch may reach.
    pub fn decides_bounds(&self, position: usize) -> bool {
        self.pointers.iter().any(|pointer| pointer.1 == position)
            || self.displacements.iter().any(|displacement| displacement.1 == position)
    }

    pub fn of(program: &Program, analysis: &Analysis) -> Self {
        let facts = analysis.functions[0].clone();
        let values = &facts.ssa.values;
        let open_sites = analysis.sites_needing_checks();
        let mut blocks = summarise_blocks(&facts);
        let accesses = facts.ssa.accesses.iter().flat_map(|each| [Some(each.address), Some(each.size), each.guard]);
        let conditions = facts.ssa.conditions.iter().zip(&blocks).filter(|(_, block)| block.leads_to_access);
        let passed = facts.passed_roots(&analysis.pointer_parameters);
        let relevant =
            reachable(&facts, accesses.chain(conditions.map(|(&when, _)| when)).flatten().chain(passed), true);
        let (mut scalars, mut input_of) = (Vec::new(), FxHashMap::default());
        for &id in &relevant {
            match values[id].value {
                Value::Phi(phi) => blocks[values.phis[phi].block].phis.push(phi),
                Value::Parameter { index, offset } => {
                    input_of.insert(id, SHAPE_INPUTS + scalars.len());
                    scalars.push(Scalar { index, offset, bytes: values[id].bits / 8 });
                }
                _ => {}
            }
        }
        let pointers = analysis.pointer_parameters[0].iter().map(|&pointer| {
            let scalar = Scalar { index: pointer.index, offset: pointer.offset, bytes: 8 };
            let position = scalars.iter().position(|&other| other == scalar).unwrap_or_else(|| {
                scalars.push(scalar);
                scalars.len() - 1
            });
            (pointer, SHAPE_INPUTS + position)
        });
        Self {
            pointers: pointers.collect(),
            ones: crate::analysis::bits::possible_ones(values),
            first_uses: first_uses(&facts, &analysis.pointer_parameters[0]),
            displacements: displacements(&facts, &analysis.pointer_parameters[0], &input_of),
            symbols: (0..program.symbols.len()).map(|symbol| extent(program, symbol)).collect(),
            loops: (0..facts.flow.loops.len()).map(|id| summarise_loop(&facts, id, &blocks)).collect(),
            reached_by_call: sites_behind_calls(analysis, &open_sites),
            facts,
            blocks,
            input_of,
            open_sites,
            scalars,
        }
    }
}

fn first_uses(facts: &FunctionFacts, pointers: &[PointerParameter]) -> Vec<Option<usize>> {
    let mut sites = vec![None; pointers.len()];
    for (access, site) in facts.ssa.accesses.iter().zip(facts.first_site..) {
        if let Some(pointer) = facts.origins.root(access.address).and_then(|root| facts.position_among(pointers, root))
        {
            sites[pointer].get_or_insert(site);
        }
    }
    sites
}

fn displacements(
    facts: &FunctionFacts,
    pointers: &[PointerParameter],
    input_of: &FxHashMap<ValueId, usize>,
) -> Vec<(usize, usize, i64)> {
    let values = &facts.ssa.values;
    let mut found = std::collections::BTreeSet::new();
    for (id, form) in facts.forms.iter().enumerate().filter(|(_, form)| form.terms.len() > 1) {
        if let Some(root) = facts.origins.root(id)
            && let Some(pointer) = facts.position_among(pointers, root)
        {
            let counts = form.terms.iter().filter(|&&(term, _)| term != root && values[term].bits == 64);
            found.extend(counts.filter_map(|(term, scale)| Some((pointer, *input_of.get(term)?, *scale))));
        }
    }
    found.into_iter().collect()
}

fn extent(program: &Program, symbol: usize) -> Option<Extent> {
    let declaration = match program.symbols[symbol].kind {
        SymbolKind::Parameter(index) => program.functions[0].text.parameters.get(index),
        _ => program.symbols[symbol].variable(),
    }?;
    let is_windowed = crate::analysis::origin::Window::from(declaration.space) != crate::analysis::origin::Window::Flat;
    let size = declaration.size.or((!declaration.is_extern).then_some(0));
    Some(Extent { size, align: declaration.align, is_windowed })
}

fn summarise_blocks(facts: &FunctionFacts) -> Vec<BlockSummary> {
    let summarise = |lines: &Range<usize>| {
        let accesses = |line| facts.ssa.accesses.partition_point(|access| access.line < line);
        let calls = |line| facts.ssa.calls.partition_point(|call| call.line < line);
        let (accesses, calls) = (accesses(lines.start)..accesses(lines.end), calls(lines.start)..calls(lines.end));
        BlockSummary { accesses, calls, ..BlockSummary::default() }
    };
    let mut blocks: Vec<_> = facts.flow.blocks.iter().map(|block| summarise(&block.lines)).collect();
    let touches = |block: &BlockSummary| !block.accesses.is_empty() || !block.calls.is_empty();
    let mut pending: Vec<_> = (0..blocks.len()).filter(|&id| touches(&blocks[id])).collect();
    while let Some(id) = pending.pop() {
        for &(from, _) in &facts.flow.blocks[id].predecessors {
            if !std::mem::replace(&mut blocks[from].leads_to_access, true) {
                pending.push(from);
            }
        }
    }
    blocks
}

/// The values that `roots` are computed from, in order.
fn reachable(facts: &FunctionFacts, roots: impl IntoIterator<Item = ValueId>, through_phis: bool) -> Vec<ValueId> {
    let values = &facts.ssa.values;
    let (mut seen, mut pending) = (rustc_hash::FxHashSet::default(), Vec::from_iter(roots));
    while let Some(id) = pending.pop() {
        match values[id].value {
            _ if !seen.insert(id) => {}
            Value::Phi(phi) if through_phis => pending.extend(&values.phis[phi].inputs),
            value => pending.extend(value.operands()),
        }
    }
    let mut found = Vec::from_iter(seen);
    found.sort_unstable();
    found
}

fn summarise_loop(facts: &FunctionFacts, id: LoopId, blocks: &[BlockSummary]) -> LoopSummary {
    let (flow, values) = (&facts.flow, &facts.ssa.values);
    let this = &flow.loops[id];
    let mut pending = Vec::new();
    for &block in this.blocks.iter().filter(|&&block| this.latches.iter().all(|&latch| flow.dominates(block, latch))) {
        let mut staying = flow.blocks[block].edges.iter().filter(|edge| flow.loop_contains(id, edge.to));
        if let (Some(edge), None) = (staying.next(), staying.next()) {
            pending.extend(facts.ssa.conditions[block].zip(edge.when));
        }
    }
    let mut continues_if = Vec::new();
    while let Some((condition, truth)) = pending.pop().filter(|_| continues_if.len() < 8) {
        let (condition, truth) = values.without_not(condition, truth);
        match (values[condition].value, truth) {
            (Value::Binary(Op::And, a, b), true) | (Value::Binary(Op::Or, a, b), false) if pending.len() < 8 => {
                pending.extend([(a, truth), (b, truth)]);
            }
            (Value::Compare(relation, a, b), _) => continues_if.push(relation.oriented(truth, a, b)),
            _ => {}
        }
    }
    let tested = reachable(facts, continues_if.iter().flat_map(|&(_, a, b)| [a, b]), false);
    let is_recurrence = |&phi: &usize| {
        let phi = Some(&values.phis[phi]).filter(|_| facts.steps[phi].is_none());
        phi.filter(|phi| tested.binary_search(&phi.node).is_ok()).is_some_and(|phi| {
            reachable(facts, phi.inputs.iter().copied(), false).into_iter().all(|value| {
                value == phi.node || !values[value].value.operands().is_empty() || is_invariant(values, flow, id, value)
            })
        })
    };
    LoopSummary {
        continues_if,
        recurrences: blocks[this.blocks[0]].phis.iter().copied().filter(is_recurrence).collect(),
    }
}

fn sites_behind_calls(analysis: &Analysis, open: &SiteSet) -> Vec<SiteSet> {
    let is_called_by_kernel = |function| analysis.functions[0].ssa.calls.iter().any(|call| call.callee == function);
    let behind = |function: usize| {
        let mut sites = SiteSet::with_capacity(open.len());
        let (mut seen, mut pending) = (vec![false; analysis.functions.len()], vec![function]);
        while let Some(index) = pending.pop() {
            if !std::mem::replace(&mut seen[index], true) {
                let facts = &analysis.functions[index];
                sites.insert_range(facts.first_site..facts.first_site + facts.ssa.accesses.len());
                pending.extend(facts.ssa.calls.iter().map(|call| call.callee));
            }
        }
        sites.intersect_with(open);
        sites
    };
    (0..analysis.functions.len())
        .map(|each| if is_called_by_kernel(each) { behind(each) } else { SiteSet::new() })
        .collect()
}
