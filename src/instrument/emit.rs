//! Writes one function's body, block by block.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::fmt::Write;
use std::ops::Range;

use rustc_hash::{FxHashMap, FxHashSet};

use super::Unit;
use super::abi::{QUERY, Query};
use super::bounds::{Holder, Limits};
use super::exact::Ask;
use super::gates::Gate;
use super::links::Chains;
use super::writer::{Moment, Temp, Writer, put};
use crate::analysis::FunctionFacts;
use crate::analysis::flow::{BlockId, LoopId};
use crate::analysis::value::{Value, ValueId, Values};
use crate::program::{Effect, Function, Instruction, Line, Register, Unsupported};

/// In one function. Beyond these, the driver's compiler takes from ten seconds to many minutes.
const MAX_CHECKS: usize = 3000;
const MAX_SLOW_CALLS: usize = 1000;

/// A function, with what it needs from its launches.
pub(super) struct Written {
    pub ptx: String,
    /// It searches the table of buffers.
    pub looks_up: bool,
    pub gates: Vec<Gate>,
}

/// Where each line's items start in a list that is in line order.
struct ByLine(Vec<usize>);

impl ByLine {
    fn new(line_count: usize, lines: impl Iterator<Item = usize>) -> Self {
        let mut starts = vec![0; line_count + 1];
        lines.for_each(|line| starts[line + 1] += 1);
        (0..line_count).for_each(|line| starts[line + 1] += starts[line]);
        Self(starts)
    }

    fn at(&self, line: usize) -> Range<usize> {
        self.0.get(line..).and_then(<[_]>::first_chunk).map_or(0..0, |&[start, end]| start..end)
    }
}

pub(super) struct Emitter<'e, 'a> {
    pub unit: &'e Unit<'e, 'a>,
    pub index: usize,
    pub function: &'e Function<'a>,
    pub facts: &'e FunctionFacts,
    /// The analysis's values, and those that hoisted checks add.
    pub values: Cow<'e, Values>,
    pub out: Writer,
    pub scratch: String,
    /// The roots whose bounds some check or callee needs.
    pub roots: FxHashSet<ValueId>,
    /// The registers that carry one of those roots into a merge.
    pub merging: FxHashSet<Register>,
    pub chains: Chains,
    pub held: FxHashMap<Holder, Limits>,
    /// Looked up inside a loop, where the last answer is tried first.
    pub remembered: BTreeSet<ValueId>,
    pub looks_up: bool,
    pub gates: Vec<Gate>,
    pub obstacle: Option<Unsupported>,
    pub block: BlockId,
    pub line: usize,
    /// Values and bounds already in registers for the current line.
    pub computed: FxHashMap<ValueId, Temp>,
    pub bounded: FxHashMap<ValueId, Limits>,
    /// The root and the address width whose bounds the query holds.
    pub asked_about: Option<(ValueId, u8)>,
    pub slow_calls: usize,
    /// Earlier lines that are still to be written.
    pub postponed: FxHashSet<usize>,
    /// The lines of the main path since the block's start, or its latest branch to a dead end.
    pub recent: Vec<usize>,
    phis: Vec<Vec<usize>>,
    accesses: ByLine,
    writes: ByLine,
    /// The loops that have a second copy.
    copied: FxHashSet<LoopId>,
    /// While such a copy is written: its loop, and the accesses that its test covers.
    pub inside_copy: Option<(LoopId, FxHashSet<usize>)>,
}

impl<'e, 'a> Emitter<'e, 'a> {
    pub fn new(unit: &'e Unit<'e, 'a>, index: usize) -> Self {
        let facts = &unit.analysis.functions[index];
        let values = Cow::Borrowed(&facts.ssa.values);
        let checked =
            facts.ssa.accesses.iter().enumerate().filter(|(access, _)| unit.checked[facts.first_site + access]);
        let origins = checked.filter_map(|(_, access)| facts.origins.of(access.address, access.space.into()));
        let roots = facts.with_sources(
            origins.map(|origin| origin.root).chain(facts.passed_roots(&unit.analysis.pointer_parameters)),
        );
        let register_of = |root: &ValueId| {
            if let Value::Phi(phi) = values[*root].value { Some(values.phis[phi].register) } else { None }
        };
        let line_count = unit.program.functions[index].lines.len();
        let mut phis = vec![Vec::new(); facts.flow.blocks.len()];
        values.phis.iter().enumerate().for_each(|(phi, each)| phis[each.block].push(phi));
        Self {
            unit,
            index,
            function: &unit.program.functions[index],
            facts,
            merging: roots.iter().filter_map(register_of).collect(),
            values,
            out: Writer::for_lines(line_count),
            scratch: String::new(),
            roots,
            chains: Chains::default(),
            held: FxHashMap::default(),
            remembered: BTreeSet::new(),
            looks_up: false,
            gates: Vec::new(),
            obstacle: None,
            block: 0,
            line: 0,
            computed: FxHashMap::default(),
            bounded: FxHashMap::default(),
            asked_about: None,
            slow_calls: 0,
            postponed: FxHashSet::default(),
            recent: Vec::new(),
            phis,
            accesses: ByLine::new(line_count, facts.ssa.accesses.iter().map(|access| access.line)),
            writes: ByLine::new(line_count, facts.ssa.writes.iter().map(|write| write.0)),
            copied: FxHashSet::default(),
            inside_copy: None,
        }
    }

    pub fn run(mut self) -> Result<Written, Unsupported> {
        if self.unit.checked.count_ones(self.facts.first_site..self.facts.first_site + self.facts.ssa.accesses.len())
            > MAX_CHECKS
        {
            return Err(Unsupported::TooManyChecks);
        }
        self.chains = self.find_chains().unwrap_or_default();
        let (flow, function) = (&self.facts.flow, self.function);
        let mut hoists: FxHashMap<_, _> =
            (0..flow.loops.len()).filter_map(|id| Some((id, self.plan_hoist(id)?))).collect();
        self.copied = hoists.keys().copied().collect();
        let parameters = (0..function.registers.len()).filter(|&register| function.registers[register].is_parameter);
        parameters.for_each(|register| self.out.note(Moment::StartOfBlock(0), register));
        self.receive_parameters();
        for block in (0..flow.blocks.len()).filter(|&block| flow.blocks[block].rank.is_some()) {
            if let Some((id, hoist)) = flow.loop_headed_by(block).and_then(|id| hoists.remove_entry(&id)) {
                self.emit_copy(id, hoist);
            }
            self.emit_block(block, Some(block + 1));
        }
        if self.slow_calls > MAX_SLOW_CALLS {
            return Err(Unsupported::TooManyChecks);
        }
        self.obstacle.take().map_or(Ok(()), Err)?;
        let mut ptx = format!("\n{}\n{{\n", self.unit.head(self.index, &self.gates));
        self.declare_registers(&mut ptx);
        function.locals.iter().for_each(|&symbol| self.unit.declare(symbol, &mut ptx));
        let mut start = self.forget_remembered();
        if self.index == 0 {
            _ = writeln!(ptx, "\t.local .align 8 .b8 $cg_query[{}];\n\t.reg .b32 {QUERY};", size_of::<Query>());
            _ = writeln!(start, "\tmov.u32 {QUERY}, $cg_query;");
        }
        self.out.finish(function, &start, &mut ptx);
        ptx.push_str("}\n");
        Ok(Written { ptx, looks_up: self.looks_up, gates: self.gates })
    }

    fn declare_registers(&self, ptx: &mut String) {
        let mut by_type = std::collections::BTreeMap::<_, Vec<&str>>::new();
        for register in self.function.registers.iter().filter(|register| !register.is_parameter) {
            by_type.entry(register.declaration.prefix).or_default().push(&register.name);
        }
        for (prefix, names) in by_type {
            names.chunks(16).for_each(|names| _ = writeln!(ptx, "\t{prefix} {};", names.join(", ")));
        }
    }

    pub fn name(&self, register: Register) -> &'e str {
        &self.function.registers[register].name
    }

    pub fn move_to(&mut self, line: usize) {
        self.line = line;
        self.computed.clear();
        self.bounded.clear();
    }

    pub fn accesses_at(&self, line: usize) -> Range<usize> {
        self.accesses.at(line)
    }

    /// The accesses of a line that the copy being written must check.
    pub fn checked_at(&self, line: usize) -> impl Iterator<Item = usize> {
        let is_covered = |index: &usize| self.inside_copy.as_ref().is_some_and(|(_, covered)| covered.contains(index));
        self.accesses_at(line)
            .filter(move |index| self.unit.checked[self.facts.first_site + index] && !is_covered(index))
    }

    /// Whether this is the copy of a loop that only runs when the test of its whole range fails.
    pub fn is_in_fallback(&self) -> bool {
        let (block, is_testing) = (&self.facts.flow.blocks[self.block], self.inside_copy.is_some());
        !is_testing && block.innermost_loop.is_some_and(|id| self.copied.contains(&id))
    }

    pub fn writes_at(&self, line: usize) -> &'e [(usize, Register, ValueId)] {
        &self.facts.ssa.writes[self.writes.at(line)]
    }

    /// The label that a branch from the current block to `block` takes.
    pub fn target(&self, block: BlockId) -> String {
        let flow = &self.facts.flow;
        match flow.blocks[block].innermost_loop.filter(|id| self.copied.contains(id)) {
            Some(id) if !flow.loop_contains(id, self.block) => format!("$cg_test{block}"),
            Some(_) if self.inside_copy.is_some() => format!("$cg_fast{block}"),
            _ => format!("$cg_block{block}"),
        }
    }

    pub fn start_block(&mut self, block: BlockId) {
        self.block = block;
        self.recent.clear();
        self.move_to(self.facts.flow.blocks[block].lines.start);
        for phi in self.phis[block].clone() {
            self.out.note(Moment::StartOfBlock(block), self.values.phis[phi].register);
            self.receive_merged(phi);
        }
    }

    /// `next` is the block that is written after this one.
    pub fn emit_block(&mut self, id: BlockId, next: Option<BlockId>) {
        let block = &self.facts.flow.blocks[id];
        self.block = id;
        self.out.label(self.target(id));
        self.start_block(id);
        let (mut line, mut results) = (block.lines.start, Vec::new());
        while line < block.lines.end {
            self.move_to(line);
            match &self.function.lines[line] {
                Line::Label(_) => {}
                Line::Pragma(pragma) => put!(self.out, "{pragma}"),
                Line::Instruction(instruction)
                    if instruction.effect != Effect::Pinned && self.checked_at(line).next().is_some() =>
                {
                    let segment = self.plan_segment(line, block.lines.end);
                    self.emit_segment(&segment);
                    line = segment.lines.end - 1;
                }
                Line::Instruction(instruction) => {
                    self.emit_exact(line, instruction, Ask::IfCheckFails);
                    self.note_writes(line);
                    results.push(line);
                    // Nothing may branch or call while a call's results are still being read.
                    let following = (line + 1 < block.lines.end).then(|| self.function.instruction(line + 1)).flatten();
                    if !following.is_some_and(|next| next.name() == "ld" && next.parameter_slot().is_some()) {
                        results.drain(..).for_each(|line| self.follow_writes(line));
                    }
                }
            }
            line += 1;
        }
        let meets_copy = || self.facts.flow.loop_headed_by(id + 1).is_some_and(|id| self.copied.contains(&id));
        if block.falls_through && (next != Some(id + 1) || meets_copy()) {
            put!(self.out, "bra {};", self.target(id + 1));
        } else if id + 1 == self.facts.flow.blocks.len() {
            put!(self.out, "ret;");
        }
    }

    pub fn emit_plain(&mut self, line: usize, instruction: &Instruction) {
        if instruction.effect == Effect::Branch && self.emit_return(instruction) {
            return;
        }
        let calls = &self.facts.ssa.calls;
        let extra = match calls.binary_search_by_key(&line, |call| call.line) {
            Ok(call) => {
                let is_users = instruction.location.is_some_and(|location| !location.is_system);
                self.extra_arguments(&calls[call], is_users.then_some(self.facts.first_call + call))
            }
            Err(_) => Vec::new(),
        };
        self.print(instruction, &self.guard(instruction), &extra);
    }

    pub fn note_writes(&mut self, line: usize) {
        self.recent.extend((!self.out.is_cold).then_some(line));
        self.writes_at(line).iter().for_each(|&(_, register, _)| self.out.note(Moment::AfterLine(line), register));
    }

    pub fn follow_writes(&mut self, line: usize) {
        for &(_, register, value) in self.writes_at(line) {
            self.move_to(line + 1);
            self.follow_write(line, register, value);
        }
    }
}
