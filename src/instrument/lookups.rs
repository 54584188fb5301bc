//! Finds the buffer that a loaded pointer points into.

use std::mem::offset_of;

use super::abi::{HASH_AT, HASH_FACTOR, HINT_SLOTS, Leeway, QUERY, Query, TABLE_HEADER_BYTES, VACANT};
use super::bounds::{Holder, Limits};
use super::emit::Emitter;
use super::writer::{Temp, put};
use crate::analysis::origin::Window;
use crate::analysis::value::{Value, ValueId};
use crate::ptx::Space;

/// Pointers that differ above so many bits have different hints.
const HINT_SHIFT: u32 = 19;

impl Emitter<'_, '_> {
    /// If the pointer was loaded from global memory through another loaded or merged one, the root of that.
    pub(super) fn holder_of(&self, id: ValueId) -> Option<ValueId> {
        let Value::Opaque { line, .. } = self.values[id].value else { return None };
        let access =
            self.facts.ssa.accesses[self.accesses_at(line)].first().filter(|access| access.space == Space::Global)?;
        let root = self.facts.origins.of(access.address, Window::Flat)?.root;
        let is_chained = matches!(self.values[root].value, Value::Opaque { .. } | Value::Phi(_));
        (is_chained && self.roots.contains(&root) && !self.unit.uses_heap).then_some(root)
    }

    /// Finds a pointer's buffer: the one found last time round the loop, the `likely` one, one that starts there, or
    /// by a search.
    pub(super) fn look_up(&mut self, id: ValueId, pointer: Temp, likely: Option<Limits>) -> Limits {
        let (limits, done) = (self.held(Holder::Root(id)), self.out.new_label("found"));
        let Limits { low, high, .. } = limits;
        // A heap block can be freed, and another made in its place, while the kernel runs.
        if self.facts.flow.blocks[self.block].innermost_loop.is_some() && !self.unit.uses_heap {
            self.remembered.insert(id);
            let above = self.out.compute(1, "setp.ge.u64", format_args!("{pointer}, {low}"));
            let inside = self.out.compute(1, "setp.lt.and.u64", format_args!("{pointer}, {high}, {above}"));
            put!(self.out, "@{inside} bra {done};");
        }
        if let Some(likely) = likely {
            let biased = Leeway::LiveBuffers as u32;
            let is_tracked = self.out.compute(1, "setp.le.u32", format_args!("{}, {biased}", likely.leeway));
            let above = self.out.compute(1, "setp.gt.and.u64", format_args!("{pointer}, {}, {is_tracked}", likely.low));
            let inside = self.out.compute(1, "setp.lt.and.u64", format_args!("{pointer}, {}, {above}", likely.high));
            self.assign(limits, [&likely.low, &likely.high, &biased]);
            put!(self.out, "@{inside} bra {done};");
        }
        self.find_in_table(id, pointer, limits, &done);
        self.out.label(done);
        limits
    }

    /// Sets the limits, and then falls through or goes to `done`.
    pub(super) fn find_in_table(&mut self, id: ValueId, pointer: Temp, limits: Limits, done: &str) {
        let Limits { low, high, leeway, .. } = limits;
        let ([hash, shift], [slot, table]) =
            ([32; 2].map(|bits| self.out.temp(bits)), [64; 2].map(|bits| self.out.temp(bits)));
        let handle = self.context().1;
        put!(
            self.out,
            "shr.u64 {slot}, {pointer}, 8; cvt.u32.u64 {hash}, {slot}; mul.lo.u32 {hash}, {hash}, {HASH_FACTOR};"
        );
        put!(self.out, "cvt.u32.u64 {shift}, {handle}; and.b32 {shift}, {shift}, 31; shr.u32 {hash}, {hash}, {shift};");
        put!(self.out, "and.b64 {table}, {handle}, -32; mad.wide.u32 {slot}, {hash}, 16, {table};");
        let probe = self.out.new_label("probe");
        put!(self.out, "mov.b32 {leeway}, 0;");
        self.out.label(&probe);
        put!(self.out, ".pragma \"nounroll\";");
        put!(self.out, "ld.global.nc.v2.u64 {{{low}, {high}}}, [{slot}+{HASH_AT}];");
        let differs = self.out.compute(1, "setp.ne.u64", format_args!("{pointer}, {low}"));
        // A start whose slot was taken has one of the next.
        let goes_on = self.out.compute(1, "setp.ne.and.u64", format_args!("{low}, {VACANT}, {differs}"));
        put!(self.out, "add.s64 {slot}, {slot}, 16; @{goes_on} bra {probe};");
        put!(self.out, "@!{differs} bra {done};");
        // Null pointers are common, and a search would find just this.
        self.assign(limits, [&0, &0, &(Leeway::Untracked as u32)]);
        let is_null = self.out.compute(1, "setp.eq.u64", format_args!("{pointer}, 0"));
        put!(self.out, "@{is_null} bra {done};");
        self.search_with_hint(id, pointer, limits, done);
        self.looks_up = true;
    }

    /// Any hint is some buffer's bounds, or empty, so threads may overwrite each other's and read stale ones.
    fn search_with_hint(&mut self, id: ValueId, pointer: Temp, limits: Limits, done: &str) {
        let (Limits { low, high, leeway, .. }, biased) = (limits, Leeway::LiveBuffers as u32);
        let hint = self.hint_address(id, pointer);
        put!(
            self.out,
            "ld.global.v2.u64 {{{low}, {high}}}, [{hint}+{TABLE_HEADER_BYTES}]; mov.b32 {leeway}, {biased};"
        );
        let above = self.out.compute(1, "setp.gt.u64", format_args!("{pointer}, {low}"));
        let inside = self.out.compute(1, "setp.lt.and.u64", format_args!("{pointer}, {high}, {above}"));
        put!(self.out, "@{inside} bra {done};");
        self.search(pointer, limits);
        // Worked out again, since that holds no registers during the search.
        let (hint, is_global) = (self.hint_address(id, pointer), self.out.compute(1, "isspacep.global", pointer));
        let is_kept = self.out.compute(1, "setp.eq.and.u32", format_args!("{leeway}, {biased}, {is_global}"));
        put!(self.out, "@{is_kept} st.global.v2.u64 [{hint}+{TABLE_HEADER_BYTES}], {{{low}, {high}}};");
    }

    /// Less the header's size. Each root starts at a slot of its own, since each mostly points into buffers of its own.
    fn hint_address(&mut self, id: ValueId, pointer: Temp) -> Temp {
        let (handle, slot) = (self.context().1, self.out.temp(32));
        let region = self.out.compute(64, "shr.u64", format_args!("{pointer}, {HINT_SHIFT}"));
        let own = (id as u32).wrapping_mul(HASH_FACTOR) >> 16;
        put!(
            self.out,
            "cvt.u32.u64 {slot}, {region}; add.s32 {slot}, {slot}, {own}; and.b32 {slot}, {slot}, {};",
            HINT_SLOTS - 1
        );
        let table = self.out.compute(64, "and.b64", format_args!("{handle}, -{TABLE_HEADER_BYTES}"));
        self.out.compute(64, "mad.wide.u32", format_args!("{slot}, 16, {table}"))
    }

    pub(super) fn search(&mut self, pointer: Temp, Limits { low, high, leeway, .. }: Limits) {
        self.begin_queries();
        self.ask(offset_of!(Query, fault.address), pointer);
        self.slow_calls += 1;
        let query = self.out.compute(32, "mov.u32", QUERY);
        put!(self.out, "call __cuguard_find, ({query});");
        for (found, at) in [low, high, leeway].into_iter().zip((offset_of!(Query, found)..).step_by(8)) {
            put!(self.out, "ld.local.{} {found}, [{QUERY}+{at}];", found.kind());
        }
    }

    /// Code for the function's very start: a loop's first lookup must miss.
    pub(super) fn forget_remembered(&mut self) -> String {
        let remembered = self.remembered.iter().map(|&root| self.held[&Holder::Root(root)]);
        remembered.map(|Limits { low, high, .. }| format!("\tmov.b64 {low}, 0; mov.b64 {high}, 0;\n")).collect()
    }
}
