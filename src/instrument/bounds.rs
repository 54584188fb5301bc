//! Gets a root's bounds into registers, and keeps those of loaded and merged pointers beside them.

use std::mem::offset_of;

use super::abi::{self, ARGUMENT_HEADER_WORDS, Leeway, MAY_STRADDLE, QUERY, Query, WORDS_PER_POINTER};
use super::emit::Emitter;
use super::values::move_opcode;
use super::writer::{Temp, put};
use crate::analysis::Call;
use crate::analysis::origin::Window;
use crate::analysis::value::{Value, ValueId};
use crate::program::{Register, SymbolKind};

/// `low..high` in the same window as the pointer, 64 bits wide, and a [`Leeway`].
#[derive(Clone, Copy, Debug)]
pub(super) struct Limits {
    pub low: Temp,
    pub high: Temp,
    pub leeway: Temp,
    /// `high - low`, where that is at hand: ptxas does not simplify the difference.
    pub size: Option<Temp>,
}

/// Whose bounds a set of long-lived registers holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Holder {
    Root(ValueId),
    /// What was last written to a register that carries a merged pointer.
    Register(Register),
}

impl Emitter<'_, '_> {
    fn fresh(&mut self) -> Limits {
        Limits { low: self.out.temp(64), high: self.out.temp(64), leeway: self.out.temp(32), size: None }
    }

    pub(super) fn held(&mut self, holder: Holder) -> Limits {
        let known = self.held.get(&holder).copied();
        let limits = known.unwrap_or_else(|| self.fresh());
        self.held.insert(holder, limits);
        limits
    }

    pub(super) fn assign(&mut self, to: Limits, [low, high, leeway]: [&dyn std::fmt::Display; 3]) {
        put!(self.out, "mov.b64 {}, {low}; mov.b64 {}, {high}; mov.b32 {}, {leeway};", to.low, to.high, to.leeway);
    }

    fn copy(&mut self, to: Holder, from: Limits) {
        let to = self.held(to);
        self.assign(to, [&from.low, &from.high, &from.leeway]);
    }

    fn empty(&mut self, leeway: Leeway) -> Limits {
        let limits = self.fresh();
        self.assign(limits, [&0, &0, &(leeway as u32)]);
        limits
    }

    fn exactly(&mut self, low: Temp, size: impl std::fmt::Display) -> Limits {
        let size = self.out.compute(64, "mov.b64", size);
        let high = self.out.compute(64, "add.s64", format_args!("{low}, {size}"));
        Limits { low, high, leeway: self.out.compute(32, "mov.b32", Leeway::None as u32), size: Some(size) }
    }

    /// The position among the function's pointer parameters.
    fn pointer_position(&self, root: ValueId) -> Option<usize> {
        self.facts.position_among(&self.unit.analysis.pointer_parameters[self.index], root)
    }

    pub(super) fn passed_by_host(&self, root: ValueId) -> Option<usize> {
        self.pointer_position(root).filter(|&position| self.index == 0 && position < self.unit.passed_pointers)
    }

    /// The bounds of whatever `pointer` derives from.
    fn limits_of(&mut self, pointer: ValueId) -> Limits {
        match self.facts.origins.root(pointer) {
            Some(root) => self.limits(root),
            None => self.empty(Leeway::Untracked),
        }
    }

    pub(super) fn limits(&mut self, root: ValueId) -> Limits {
        if let Some(&known) = self.bounded.get(&root) {
            return known;
        }
        let node = self.values[root];
        let limits = match node.value {
            _ if let Some(position) = self.passed_by_host(root) => {
                let at = 8 * (ARGUMENT_HEADER_WORDS + WORDS_PER_POINTER * position);
                let [low, high, leeway] = [(64, at), (64, at + 8), (32, at + 16)].map(|(bits, at)| {
                    self.out.compute(bits, format_args!("ld.param.u{bits}"), format_args!("[__cuguard_arguments+{at}]"))
                });
                Limits { low, high, leeway, size: None }
            }
            Value::Symbol(symbol) => {
                let (low, named) = (self.address_of(symbol, 64), &self.unit.program.symbols[symbol]);
                let declared = match named.kind {
                    SymbolKind::Parameter(index) => self.function.text.parameters.get(index),
                    _ => named.variable(),
                };
                match declared.and_then(|declared| declared.size) {
                    Some(size) => self.exactly(low, size),
                    None if declared.is_some_and(|declared| Window::from(declared.space) == Window::Shared) => {
                        let size = self.out.compute(32, "mov.u32", "%dynamic_smem_size");
                        let size = self.out.compute(64, "cvt.u64.u32", size);
                        self.exactly(low, size)
                    }
                    None => self.empty(Leeway::Untracked),
                }
            }
            Value::Object { address, size } => {
                let low = self.value(address);
                self.exactly(low, size)
            }
            Value::Convert { address, .. } | Value::Remap { address, .. } => {
                let inner = self.limits_of(address);
                let rank =
                    node.value.operands().get(1).map(|&rank| format!(", {}", self.value(rank))).unwrap_or_default();
                let low = self.out.compute(64, move_opcode(node.value, 64), format_args!("{}{rank}", inner.low));
                let size = inner
                    .size
                    .unwrap_or_else(|| self.out.compute(64, "sub.s64", format_args!("{}, {}", inner.high, inner.low)));
                // Other buffers are only within reach of generic addresses.
                let kept =
                    if matches!(node.value, Value::Remap { generic: true, .. }) { u32::MAX } else { MAY_STRADDLE };
                Limits {
                    leeway: self.out.compute(32, "and.b32", format_args!("{}, {kept}", inner.leeway)),
                    ..self.exactly(low, size)
                }
            }
            Value::Select { condition, yes, no } => {
                let (condition, yes, no) = (self.value(condition), self.limits_of(yes), self.limits_of(no));
                let [low, high, leeway] = [(64, yes.low, no.low), (64, yes.high, no.high), (32, yes.leeway, no.leeway)]
                    .map(|(bits, yes, no)| {
                        self.out.compute(bits, format_args!("selp.b{bits}"), format_args!("{yes}, {no}, {condition}"))
                    });
                Limits { low, high, leeway, size: None }
            }
            _ => self.held(Holder::Root(root)),
        };
        self.bounded.insert(root, limits);
        limits
    }

    /// Bounds for an address of unknown origin: the block's shared memory, or the buffer that it lies in.
    pub(super) fn limits_around(&mut self, id: ValueId, address: Temp, window: Window) -> Limits {
        if window != Window::Shared {
            return self.look_up(id, address, None);
        }
        let wide = if address.bits() == 64 { address } else { self.out.compute(64, "cvt.u64.u32", address) };
        // The bits above say which block of the cluster.
        let low = self.out.compute(64, "and.b64", format_args!("{wide}, -16777216"));
        let own = self.out.compute(32, "mov.u32", "%total_smem_size");
        let reserved = abi::reserved_shared_bytes(self.unit.program.module.architecture());
        let size = self.out.compute(64, "mad.wide.u32", format_args!("{own}, 1, {reserved}"));
        self.exactly(low, size)
    }

    /// Fills in what the queries that follow have in common.
    pub(super) fn begin_queries(&mut self) {
        let (launch, handle) = self.context();
        self.ask(offset_of!(Query, fault.launch), launch);
        self.ask(offset_of!(Query, table), handle);
        self.asked_about = None;
    }

    /// The launch's number with the caller, and the table's handle.
    pub(super) fn context(&mut self) -> (Temp, Temp) {
        let [launch, table] = [("%cg_launch", 0), ("%cg_table", 8)].map(|(register, at)| match self.index {
            0 => self.out.compute(64, "ld.param.u64", format_args!("[__cuguard_arguments+{at}]")),
            _ => self.out.compute(64, "mov.b64", register),
        });
        (launch, table)
    }

    /// On entry: the bounds of pointer parameters that are not among the kernel's arguments.
    pub(super) fn receive_parameters(&mut self) {
        let mut roots: Vec<_> =
            self.roots.iter().copied().filter(|&root| self.passed_by_host(root).is_none()).collect();
        roots.sort_unstable();
        for root in roots {
            let Some(n) = self.pointer_position(root) else { continue };
            let pointer = self.value(root);
            if self.index == 0 {
                self.look_up(root, pointer, None);
                continue;
            }
            let (limits, done) = (self.held(Holder::Root(root)), self.out.new_label("passed"));
            self.assign(
                limits,
                [&format_args!("%cg_low{n}"), &format_args!("%cg_high{n}"), &format_args!("%cg_leeway{n}")],
            );
            let is_known =
                self.out.compute(1, "setp.ne.u32", format_args!("{}, {}", limits.leeway, Leeway::Unresolved as u32));
            put!(self.out, "@{is_known} bra {done};");
            self.search(pointer, limits);
            put!(self.out, "or.b32 {0}, {0}, {MAY_STRADDLE};", limits.leeway);
            self.out.label(done);
        }
    }

    /// The arguments that a rewritten callee takes after its own. `caller` replaces the launch word's upper half.
    pub(super) fn extra_arguments(&mut self, call: &Call, caller: Option<usize>) -> Vec<String> {
        let (mut launch, table) = self.context();
        if let Some(caller) = caller {
            launch = self.out.compute(64, "bfi.b64", format_args!("{}, {launch}, 32, 32", caller + 1));
        }
        let mut arguments = vec![self.out.compute(32, "mov.u32", QUERY), launch, table];
        for pointer in &self.unit.analysis.pointer_parameters[call.callee] {
            let passed = call.arguments.get(&(pointer.index, pointer.offset));
            let limits = match passed.and_then(|&argument| self.facts.origins.of(argument, Window::Flat)) {
                Some(origin) if origin.is_rounded => {
                    let limits = self.limits(origin.root);
                    Limits {
                        leeway: self.out.compute(32, "or.b32", format_args!("{}, {MAY_STRADDLE}", limits.leeway)),
                        ..limits
                    }
                }
                Some(origin) => self.limits(origin.root),
                _ => {
                    self.looks_up = true;
                    self.empty(Leeway::Unresolved)
                }
            };
            arguments.extend([limits.low, limits.high, limits.leeway]);
        }
        arguments.iter().map(Temp::to_string).collect()
    }

    /// At a block's start: merged pointers take the bounds of whichever value arrived.
    pub(super) fn receive_merged(&mut self, phi: usize) {
        let (node, register) = (self.values.phis[phi].node, self.values.phis[phi].register);
        if self.roots.contains(&node) {
            let arrived = self.held(Holder::Register(register));
            self.copy(Holder::Root(node), arrived);
            self.judge_node(node);
        }
    }

    /// Whether a write at `line` produces a loaded pointer whose bounds are needed.
    pub(super) fn is_looked_up(&self, value: ValueId, line: usize) -> bool {
        matches!(self.values[value].value, Value::Opaque { line: own, .. } if own == line)
            && self.roots.contains(&value)
    }

    /// After a write: finds a loaded pointer's bounds, and sends a merged one's along with it.
    pub(super) fn follow_write(&mut self, line: usize, register: Register, value: ValueId) {
        if self.is_looked_up(value, line) && !self.borrow_bounds(value) {
            let (pointer, likely) = (self.value(value), self.holder_of(value).map(|holder| self.limits(holder)));
            self.look_up(value, pointer, likely);
        }
        if self.merging.contains(&register)
            && self.facts.origins.root(value).is_none_or(|root| self.roots.contains(&root))
        {
            let limits = self.limits_of(value);
            self.copy(Holder::Register(register), limits);
        }
    }
}
