//! Copies and fills, checked against the buffers that they touch.

use smallvec::SmallVec;

use crate::shim::dispatch::Call;
use crate::shim::ffi::{Copy2D, Copy3D, Handle, MemsetNode, Place, Ptr, Status};
use crate::shim::session::Session;
use crate::stack::Event;

/// The bytes from the first that a call touches on one side to the last.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    verb: &'static str,
    /// The pointer that was given; the bytes start `offset` after it.
    pub base: u64,
    offset: u64,
    length: u64,
}

pub type Spans = SmallVec<[Span; 2]>;

const VERBS: [&str; 2] = ["writes", "reads"];

impl Place {
    /// `None` for an array, which the driver bounds itself.
    fn address(&self) -> Option<u64> {
        match self.memory_type {
            1 => Some(self.host),
            2 | 4 => Some(self.device),
            _ => None,
        }
    }
}

impl Span {
    pub fn linear(to: u64, from: u64, length: u64) -> [Self; 2] {
        [(VERBS[0], to), (VERBS[1], from)].map(|(verb, base)| Self { verb, base, offset: 0, length })
    }

    /// A box of `size` at `corner`, both as bytes, rows and slices, in memory with the given pitch and rows per slice.
    fn of_box(verb: &'static str, base: u64, corner: [u64; 3], size: [u64; 3], pitch: u64, rows: u64) -> Self {
        let flat =
            |[x, y, z]: [u64; 3]| z.saturating_mul(rows).saturating_add(y).saturating_mul(pitch).saturating_add(x);
        let length = if size.contains(&0) { 0 } else { flat([size[0], size[1] - 1, size[2] - 1]) };
        Self { verb, base, offset: flat(corner), length }
    }

    pub fn of_2d(copy: Option<Copy2D>) -> Spans {
        let Some(copy) = copy else { return Spans::new() };
        let size = [copy.width_bytes, copy.height, 1];
        let sides = VERBS.into_iter().zip([copy.destination, copy.source]);
        sides
            .filter_map(|(verb, side)| {
                Some(Self::of_box(verb, side.place.address()?, [side.x_bytes, side.y, 0], size, side.pitch, 0))
            })
            .collect()
    }

    pub fn of_3d(copy: Option<Copy3D>) -> Spans {
        let Some(copy) = copy else { return Spans::new() };
        let size = [copy.width_bytes, copy.height, copy.depth];
        let sides = VERBS.into_iter().zip([copy.destination, copy.source]);
        sides
            .filter_map(|(verb, side)| {
                Some(Self::of_box(
                    verb,
                    side.place.address()?,
                    [side.x_bytes, side.y, side.z],
                    size,
                    side.pitch,
                    side.height,
                ))
            })
            .collect()
    }

    pub fn of_batch(to: Ptr<u64>, from: Ptr<u64>, sizes: Ptr<u64>, count: usize) -> Spans {
        (0..count)
            .map_while(|index| Some(Self::linear(to.nth(index)?, from.nth(index)?, sizes.nth(index)?)))
            .flatten()
            .collect()
    }

    /// The call's name says how wide an element is.
    pub fn of_fill(call: &Call, to: u64, pitch: u64, width: u64, height: u64) -> Self {
        let element = match call.name().bytes().rfind(u8::is_ascii_digit) {
            Some(b'8') => 1,
            Some(b'6') => 2,
            _ => 4,
        };
        Self::of_box(VERBS[0], to, [0; 3], [width.saturating_mul(element), height, 1], pitch, 0)
    }

    pub fn of_memset_node(node: MemsetNode) -> Self {
        Self::of_box(
            VERBS[0],
            node.address,
            [0; 3],
            [node.width.saturating_mul(node.element_size.into()), node.height, 1],
            node.pitch,
            0,
        )
    }

    fn start(&self) -> u64 {
        self.base.wrapping_add(self.offset)
    }
}

/// Reports the first span that is not allowed, and says whether there was one.
pub fn report_misuse(session: &Session, spans: &[Span], event: impl FnOnce() -> Event) -> bool {
    let reach = |span: &Span| if span.length == 0 { 0 } else { span.offset.saturating_add(span.length) };
    // PyTorch mostly fills what it has just allocated.
    if spans.iter().all(|span| session.buffers.is_in_new_block(span.base..span.base.saturating_add(reach(span)))) {
        return false;
    }
    let memory = session.buffers.read();
    let Some((span, misuse)) =
        spans.iter().find_map(|span| Some((span, memory.check_range(span.base, reach(span)).err()?)))
    else {
        return false;
    };
    drop(memory);
    let event = event();
    session
        .error(event.stack, |narrator| narrator.bad_copy(&event, span.verb, span.start(), span.length, Some(&misuse)));
    true
}

pub fn queue(session: &Session, call: &Call, stream: Handle, spans: &[Span], real: &dyn Fn() -> Status) -> Status {
    session.owed_markers.pay_unless_beside(call.stream(stream));
    run(session, call, spans, real)
}

pub fn run(session: &Session, call: &Call, spans: &[Span], real: &dyn Fn() -> Status) -> Status {
    // With its red zone or in quarantine, the driver would accept what it would otherwise have refused.
    if report_misuse(session, spans, || call.event()) {
        call.mark_explained();
        return Status::INVALID_VALUE;
    }
    let status = real();
    if let (Status::INVALID_VALUE, [first, ..]) = (status, spans) {
        let event = call.event();
        call.mark_explained();
        session.error(event.stack, |narrator| {
            let freed = spans.iter().find_map(|span| Some((span, narrator.memory.explain_refusal(span.base)?)));
            let span = freed.as_ref().map_or(first, |(span, _)| span);
            narrator.bad_copy(&event, span.verb, span.start(), span.length, freed.as_ref().map(|(_, misuse)| misuse))
        });
    }
    status
}
