//! Basic blocks, dominators and natural loops.

use std::ops::Range;

use petgraph::algo::dominators;
use petgraph::graph::{DiGraph, NodeIndex};
use petgraph::visit::DfsPostOrder;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::program::{Function, Line, Operand};

pub type BlockId = usize;
pub type LoopId = usize;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Edge {
    pub to: BlockId,
    /// Whether the block's last instruction ran, if that is guarded.
    pub when: Option<bool>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Block {
    pub lines: Range<usize>,
    pub edges: SmallVec<[Edge; 2]>,
    /// The last edge leads to the next block with no branch.
    pub falls_through: bool,
    /// Each reachable source block, with the position of the edge in it.
    pub predecessors: SmallVec<[(BlockId, usize); 2]>,
    /// The position in [`Flow::order`], if the block is reachable.
    pub rank: Option<usize>,
    pub dominator: BlockId,
    pub innermost_loop: Option<LoopId>,
    /// Positions in [`Flow::dominator_order`] of the blocks that this one dominates.
    dominated: Range<usize>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Loop {
    /// In reverse postorder, so the header is first.
    pub blocks: Vec<BlockId>,
    pub latches: Vec<BlockId>,
    pub parent: Option<LoopId>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Flow {
    /// In source order. Block 0 is the entry, and nothing branches to it.
    pub blocks: Vec<Block>,
    pub label_blocks: Vec<BlockId>,
    /// Reachable blocks in reverse postorder.
    pub order: Vec<BlockId>,
    /// Reachable blocks in preorder of the dominator tree.
    pub dominator_order: Vec<BlockId>,
    /// Outer loops come before inner ones.
    pub loops: Vec<Loop>,
    /// Every cycle has one way in; otherwise `loops` misses some.
    pub is_reducible: bool,
}

impl Flow {
    pub fn of(function: &Function) -> Self {
        let (blocks, label_blocks) = split(function);
        let mut flow =
            Self { blocks, label_blocks, order: vec![], dominator_order: vec![], loops: vec![], is_reducible: true };
        flow.connect(function);
        flow.find_dominators();
        flow.find_loops();
        flow
    }

    pub fn dominates(&self, above: BlockId, below: BlockId) -> bool {
        self.blocks[above].dominated.contains(&self.blocks[below].dominated.start)
    }

    pub fn block_of(&self, line: usize) -> BlockId {
        self.blocks.partition_point(|block| block.lines.end <= line)
    }

    pub fn loop_contains(&self, outer: LoopId, block: BlockId) -> bool {
        std::iter::successors(self.blocks[block].innermost_loop, |&id| self.loops[id].parent).any(|id| id == outer)
    }

    pub fn loop_headed_by(&self, block: BlockId) -> Option<LoopId> {
        self.blocks[block].innermost_loop.filter(|&id| self.loops[id].blocks[0] == block)
    }

    fn connect(&mut self, function: &Function) {
        let count = self.blocks.len();
        for (id, block) in self.blocks.iter_mut().enumerate() {
            let last = match function.lines[block.lines.clone()].last() {
                Some(Line::Instruction(last)) if last.ends_block() => Some(last),
                _ => None,
            };
            let is_guarded = last.is_some_and(|last| last.guard.is_some());
            for &label in last.into_iter().flat_map(|last| &last.operands).flat_map(targets) {
                block.edges.push(Edge { to: self.label_blocks[label], when: is_guarded.then_some(true) });
            }
            block.falls_through = (last.is_none() || is_guarded) && id + 1 < count;
            if block.falls_through {
                block.edges.push(Edge { to: id + 1, when: is_guarded.then_some(false) });
            }
        }
    }

    fn find_dominators(&mut self) {
        let mut graph = DiGraph::<(), (), usize>::default();
        self.blocks.iter().for_each(|_| _ = graph.add_node(()));
        for (from, block) in self.blocks.iter().enumerate() {
            graph.extend_with_edges(block.edges.iter().map(|edge| (from, edge.to)));
        }
        let mut search = DfsPostOrder::new(&graph, NodeIndex::new(0));
        self.order = std::iter::from_fn(|| search.next(&graph)).map(NodeIndex::index).collect();
        self.order.reverse();
        let tree = dominators::simple_fast(&graph, NodeIndex::new(0));
        let mut children = vec![Vec::new(); self.blocks.len()];
        for (rank, &id) in self.order.iter().enumerate() {
            self.blocks[id].rank = Some(rank);
            for (position, edge) in self.blocks[id].edges.clone().into_iter().enumerate() {
                self.blocks[edge.to].predecessors.push((id, position));
            }
            if let Some(parent) = tree.immediate_dominator(NodeIndex::new(id)) {
                self.blocks[id].dominator = parent.index();
                children[parent.index()].push(id);
            }
        }
        let mut pending = vec![0];
        while let Some(id) = pending.pop() {
            self.blocks[id].dominated = self.dominator_order.len()..self.dominator_order.len() + 1;
            self.dominator_order.push(id);
            pending.extend(children[id].iter().rev());
        }
        for &id in self.dominator_order.iter().rev() {
            let (parent, end) = (self.blocks[id].dominator, self.blocks[id].dominated.end);
            self.blocks[parent].dominated.end = self.blocks[parent].dominated.end.max(end);
        }
    }

    fn find_loops(&mut self) {
        for header in self.order.clone() {
            let sources = self.blocks[header].predecessors.iter().map(|&(from, _)| from);
            let retreating = sources.filter(|&from| self.blocks[from].rank >= self.blocks[header].rank);
            let (latches, others): (Vec<_>, Vec<_>) = retreating.partition(|&from| self.dominates(header, from));
            self.is_reducible &= others.is_empty();
            if latches.is_empty() {
                continue;
            }
            let id = self.loops.len();
            let parent = self.blocks[header].innermost_loop.replace(id);
            let (mut blocks, mut pending) = (vec![header], latches.clone());
            while let Some(block) = pending.pop() {
                if self.blocks[block].innermost_loop.replace(id) != Some(id) {
                    blocks.push(block);
                    pending.extend(self.blocks[block].predecessors.iter().map(|&(from, _)| from));
                }
            }
            blocks.sort_by_key(|&block| self.blocks[block].rank);
            self.loops.push(Loop { blocks, latches, parent });
        }
    }
}

fn targets<'o>(operand: &'o Operand) -> &'o [usize] {
    match operand {
        Operand::Label(label) => std::slice::from_ref(label),
        Operand::Targets(labels) => labels,
        _ => &[],
    }
}

/// Cuts at branches and at the labels that they name; debug builds hold many other labels.
fn split(function: &Function) -> (Vec<Block>, Vec<BlockId>) {
    let mut is_target = vec![false; function.label_count];
    for (_, instruction) in function.instructions(0..function.lines.len()) {
        instruction.operands.iter().flat_map(targets).for_each(|&label| is_target[label] = true);
    }
    let (mut starts, mut label_blocks) = (vec![0, 0], vec![0; function.label_count]);
    for (index, line) in function.lines.iter().enumerate() {
        match line {
            Line::Label(label) if is_target[*label] => {
                starts.extend((starts.last() != Some(&index)).then_some(index));
                label_blocks[*label] = starts.len() - 1;
            }
            Line::Instruction(instruction) if instruction.ends_block() => starts.push(index + 1),
            _ => {}
        }
    }
    starts.push(function.lines.len());
    (starts.windows(2).map(|ends| Block { lines: ends[0]..ends[1], ..Block::default() }).collect(), label_blocks)
}
