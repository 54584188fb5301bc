//! Finds where a warp's threads may have parted, and have work to do together once they meet again.
//!
//! This only chooses between two forms of check that are both right, so an estimate will do.

use petgraph::algo::dominators;
use petgraph::graph::{DiGraph, NodeIndex};

use super::FunctionFacts;
use super::flow::BlockId;
use super::value::{Special, Value};
use crate::program::Function;

/// For each value, whether it may differ between threads. Whatever is loaded counts as if it did.
fn varying_values(facts: &FunctionFacts) -> Vec<bool> {
    let values = &facts.ssa.values;
    let (mut users, mut pending) = (vec![Vec::new(); values.count()], Vec::new());
    for id in 0..values.count() {
        match values[id].value {
            Value::Special(Special::Thread(_) | Special::Lane) | Value::Opaque { .. } => pending.push(id),
            Value::Phi(phi) => values.phis[phi].inputs.iter().for_each(|&input| users[input].push(id)),
            value => value.operands().into_iter().for_each(|operand| users[operand].push(id)),
        }
    }
    let mut varies = vec![false; values.count()];
    while let Some(id) = pending.pop() {
        varies[id] = true;
        pending.append(&mut users[id]);
    }
    varies
}

/// For each block, the first one that all ways from it pass through.
fn meeting_points(facts: &FunctionFacts) -> Vec<Option<BlockId>> {
    let (blocks, mut reversed) = (&facts.flow.blocks, DiGraph::<(), (), usize>::default());
    let end = blocks.len();
    for (id, block) in blocks.iter().enumerate() {
        reversed.extend_with_edges(block.edges.iter().map(|edge| (edge.to, id)));
        reversed.extend_with_edges(block.edges.is_empty().then_some((end, id)));
    }
    reversed.extend_with_edges([(end, end)]);
    let tree = dominators::simple_fast(&reversed, NodeIndex::new(end));
    let meeting = |id| tree.immediate_dominator(NodeIndex::new(id)).map(NodeIndex::index).filter(|&at| at != end);
    (0..end).map(meeting).collect()
}

/// For each block, whether it lies between a branch that may part a warp and the place where the warp should meet.
pub fn parted_blocks(function: &Function, facts: &FunctionFacts, is_kernel: bool) -> Vec<bool> {
    let (blocks, varies, meetings) = (&facts.flow.blocks, varying_values(facts), meeting_points(facts));
    let has_work = |&meeting: &BlockId| {
        let first = function.instructions(blocks[meeting].lines.clone()).next();
        first.is_none_or(|(_, first)| !is_kernel || !matches!(first.name(), "ret" | "exit"))
    };
    let mut is_parted = vec![false; blocks.len()];
    for &branch in &facts.flow.order {
        let may_part = facts.ssa.conditions[branch].is_none_or(|condition| varies[condition]);
        // An inner branch's blocks are among those of the outer one, which came first.
        if let Some(meeting) = meetings[branch].filter(has_work)
            && may_part
            && blocks[branch].edges.len() > 1
        {
            let mut pending: Vec<_> = blocks[branch].edges.iter().map(|edge| edge.to).collect();
            while let Some(id) = pending.pop() {
                if id != meeting && !std::mem::replace(&mut is_parted[id], true) {
                    pending.extend(blocks[id].edges.iter().map(|edge| edge.to));
                }
            }
        }
    }
    is_parted
}
