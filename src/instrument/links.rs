//! Follows a chain of pointers without looking each one up.
//!
//! The nodes of a list mostly share a buffer. So a link borrows the bounds of the node that it was loaded from, and is only
//! looked up when a check against those fails.

use petgraph::graphmap::DiGraphMap;
use rustc_hash::FxHashMap;

use super::abi::Leeway;
use super::bounds::Limits;
use super::emit::Emitter;
use super::writer::{Temp, put};
use crate::analysis::access::Access;
use crate::analysis::affine::Affine;
use crate::analysis::bits::possible_ones;
use crate::analysis::value::{Value, ValueId};
use crate::program::Instruction;

/// What reaches further is an array, whose check as a whole would fail too often.
const MAX_NODE_BYTES: i64 = 4096;

#[derive(Default)]
pub(super) struct Chains {
    /// The loaded pointers that borrow, each with the root that it was loaded from.
    links: FxHashMap<ValueId, ValueId>,
    /// The links, and the merges that take bounds from one.
    nodes: FxHashMap<ValueId, Node>,
    /// For each of those, the predicate that says whether all its fields are within its bounds.
    verdicts: FxHashMap<ValueId, Temp>,
}

/// What all accesses through a root need together.
#[derive(Clone, Copy)]
struct Node {
    bytes: i64,
    align: u32,
}

impl Chains {
    pub fn has_node(&self, root: ValueId) -> bool {
        self.nodes.contains_key(&root)
    }
}

impl Emitter<'_, '_> {
    /// None, unless every pointer that could have borrowed bounds is only used to reach the fields of its node.
    pub(super) fn find_chains(&self) -> Option<Chains> {
        let holders = FxHashMap::from_iter(self.roots.iter().filter_map(|&root| Some((root, self.holder_of(root)?))));
        (!holders.is_empty()).then_some(())?;
        let merges = || {
            self.roots.iter().flat_map(|&root| self.facts.sources(root).into_iter().map(move |source| (source, root)))
        };
        let all =
            DiGraphMap::<_, ()>::from_edges(merges().chain(holders.iter().map(|(&link, &holder)| (holder, link))));
        let cycles = petgraph::algo::kosaraju_scc(&all).into_iter().filter(|members| members.len() > 1);
        let links = FxHashMap::from_iter(cycles.flatten().filter_map(|root| Some((root, *holders.get(&root)?))));

        let (merges, mut nodes) = (DiGraphMap::<_, ()>::from_edges(merges()), FxHashMap::default());
        let mut pending = Vec::from_iter(links.keys().copied());
        while let Some(root) = pending.pop() {
            if nodes.insert(root, Node { bytes: 0, align: 1 }).is_none() {
                pending.extend(merges.neighbors(root));
            }
        }
        // A merge is looked up by its own value, so that must be the link's.
        let is_unmoved = |&input: &ValueId| {
            self.facts.origins.root(input).is_none_or(|root| root == input || !nodes.contains_key(&root))
        };
        let can_look_up = |root: &ValueId| match self.values[*root].value {
            Value::Phi(phi) => self.values.phis[phi].inputs.iter().all(is_unmoved),
            _ => links.contains_key(root),
        };
        let passed = self.facts.passed_roots(&self.unit.analysis.pointer_parameters);
        (nodes.keys().all(can_look_up) && !passed.iter().any(|root| nodes.contains_key(root))).then_some(())?;
        let ones = possible_ones(&self.facts.ssa.values);
        for access in &self.facts.ssa.accesses {
            let root = self.facts.origins.root(access.address);
            if let Some((root, node)) = root.and_then(|root| Some((root, nodes.get_mut(&root)?))) {
                *node = Node {
                    bytes: node.bytes.max(self.end_of_field(root, access, &ones)?),
                    align: node.align.max(access.align),
                };
            }
        }
        Some(Chains { links, nodes, verdicts: FxHashMap::default() })
    }

    /// How far past the root the access can reach, if that is near, and it is aligned whenever the root is.
    fn end_of_field(&self, root: ValueId, access: &Access, ones: &[u64]) -> Option<i64> {
        let Affine { constant, terms } = &self.facts.forms[access.address];
        let is_step = |offset: i64| offset >= 0 && offset % i64::from(access.align) == 0;
        let mut end = constant
            .checked_add(self.span_of(access)?.end)
            .filter(|_| is_step(*constant) && terms.contains(&(root, 1)))?;
        // A tree's children are chosen between, or indexed by a few bits.
        for &(term, factor) in terms.iter().filter(|term| term.0 != root) {
            let most = match self.values[term].value {
                Value::Select { yes, no, .. } => ones[yes].max(ones[no]),
                _ => ones[term],
            };
            let [most, least] =
                [most, ones[term] & ones[term].wrapping_neg()].map(|each| factor.checked_mul(each.try_into().ok()?));
            end = end.checked_add(most?).filter(|_| least.is_some_and(is_step))?;
        }
        (end <= MAX_NODE_BYTES).then_some(end)
    }

    /// Gives a link its holder's bounds, and says whether it is one.
    pub(super) fn borrow_bounds(&mut self, root: ValueId) -> bool {
        let Some(&holder) = self.chains.links.get(&root) else { return false };
        let (Limits { low, high, .. }, own) = (self.limits(holder), self.limits(root));
        self.assign(own, [&low, &high, &(Leeway::Unresolved as u32)]);
        self.judge_node(root);
        true
    }

    /// The check of all the fields of a node, if the root is one.
    pub(super) fn node_verdict(&mut self, root: ValueId) -> Option<Temp> {
        self.chains.has_node(root).then(|| *self.chains.verdicts.entry(root).or_insert_with(|| self.out.temp(1)))
    }

    /// Call when a root gets a value or bounds.
    pub(super) fn judge_node(&mut self, root: ValueId) -> Option<()> {
        let (verdict, Node { bytes, align }) = (self.node_verdict(root)?, self.chains.nodes[&root]);
        let (pointer, limits) = (self.value(root), self.limits(root));
        let phase = self.out.compute(32, "cvt.u32.u64", pointer);
        put!(self.out, "and.b32 {phase}, {phase}, {};", align - 1);
        let is_aligned = self.out.compute(1, "setp.eq.u32", format_args!("{phase}, 0"));
        let passes = self.compare(pointer, &(0..bytes), limits, is_aligned);
        put!(self.out, "mov.pred {verdict}, {passes};");
        Some(())
    }

    /// If the access may have borrowed bounds, finds the true ones, and returns its own check against those.
    pub(super) fn resolve_bounds(&mut self, access: &Access, instruction: &Instruction) -> Option<Temp> {
        let root = self.facts.origins.root(access.address).filter(|&root| self.chains.has_node(root))?;
        let (pointer, limits) = (self.value(root), self.limits(root));
        let [found, done] = ["found", "resolved"].map(|purpose| self.out.new_label(purpose));
        let is_own =
            self.out.compute(1, "setp.ne.u32", format_args!("{}, {}", limits.leeway, Leeway::Unresolved as u32));
        put!(self.out, "@{is_own} bra {done};");
        self.find_in_table(root, pointer, limits, &found);
        self.out.label(found);
        self.judge_node(root);
        self.out.label(done);
        let address = self.base(access, instruction);
        Some(self.is_inside(access, address, self.span_of(access).as_ref(), limits))
    }
}
