//! Follows a chain of pointers without looking each one up.
//!
//! The nodes of a list mostly share a buffer. So a link borrows the bounds of the node that it was loaded from, and is only
//! looked up when a check against those fails.

use petgraph::graphmap::DiGraphMap;
use rustc_hash::{FxHashMap, FxHashSet};

use super::abi::Leeway;
use super::bounds::Limits;
use super::emit::Emitter;
use super::writer::{Temp, put};
use crate::analysis::access::Access;
use crate::analysis::value::{Value, ValueId};

/// From a buffer's start, an access this near cannot reach another buffer, and so borrowed bounds hide no overrun.
const MAX_NODE_BYTES: i64 = 256;

#[derive(Default)]
pub(super) struct Chains {
    /// The loaded pointers that borrow, each with the root that it was loaded from.
    links: FxHashMap<ValueId, ValueId>,
    /// The links, and the merges that take bounds from one.
    nodes: FxHashMap<ValueId, Node>,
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
        let roots = FxHashSet::from_iter(nodes.keys().copied());
        // A merge is looked up by its own value, so that must be the link's.
        let is_unmoved = |&input: &ValueId| {
            self.facts.origins.root(input).is_none_or(|root| root == input || !roots.contains(&root))
        };
        let can_look_up = |root: &ValueId| match self.values[*root].value {
            Value::Phi(phi) => self.values.phis[phi].inputs.iter().all(is_unmoved),
            _ => links.contains_key(root),
        };
        let passed = self.facts.passed_roots(&self.unit.analysis.pointer_parameters);
        (roots.iter().all(can_look_up) && !passed.iter().any(|root| roots.contains(root))).then_some(())?;
        for access in &self.facts.ssa.accesses {
            let root = self.facts.origins.root(access.address);
            if let Some((root, node)) = root.and_then(|root| Some((root, nodes.get_mut(&root)?))) {
                *node = Node {
                    bytes: node.bytes.max(self.end_of_field(root, access)?),
                    align: node.align.max(access.align),
                };
            }
        }
        Some(Chains { links, nodes })
    }

    fn end_of_field(&self, root: ValueId, access: &Access) -> Option<i64> {
        let form = &self.facts.forms[access.address];
        let is_field =
            form.terms[..] == [(root, 1)] && form.constant >= 0 && form.constant % i64::from(access.align) == 0;
        form.constant.checked_add(self.span_of(access)?.end).filter(|&end| is_field && end <= MAX_NODE_BYTES)
    }

    /// Gives a link its holder's bounds, and says whether it is one.
    pub(super) fn borrow_bounds(&mut self, root: ValueId) -> bool {
        let Some(&holder) = self.chains.links.get(&root) else { return false };
        let (Limits { low, high, .. }, own) = (self.limits(holder), self.limits(root));
        self.assign(own, [&low, &high, &(Leeway::Unresolved as u32)]);
        true
    }

    /// The check of all the fields of a node, if the root is one.
    pub(super) fn check_node(&mut self, root: ValueId) -> Option<Temp> {
        let Node { bytes, align } = *self.chains.nodes.get(&root)?;
        let (pointer, limits) = (self.value(root), self.limits(root));
        let phase = self.out.compute(32, "cvt.u32.u64", pointer);
        put!(self.out, "and.b32 {phase}, {phase}, {};", align - 1);
        let is_aligned = self.out.compute(1, "setp.eq.u32", format_args!("{phase}, 0"));
        Some(self.compare(pointer, &(0..bytes), limits, is_aligned))
    }

    /// If the access may have borrowed bounds, finds the true ones, and returns the check against those.
    pub(super) fn resolve_bounds(&mut self, access: &Access) -> Option<Temp> {
        let root = self.facts.origins.root(access.address).filter(|&root| self.chains.has_node(root))?;
        let (pointer, limits, done) = (self.value(root), self.limits(root), self.out.new_label("resolved"));
        let is_own =
            self.out.compute(1, "setp.ne.u32", format_args!("{}, {}", limits.leeway, Leeway::Unresolved as u32));
        put!(self.out, "@{is_own} bra {done};");
        self.find_in_table(root, pointer, limits, &done);
        self.out.label(done);
        self.check_node(root)
    }
}
