//! A launch that runs the program's own machine code unchecked: it is recorded, given red zones, and marked.

use super::launch::Dispatch;
use crate::kernel::WhyWatched;
use crate::shim::device::Lane;
use crate::shim::ffi::Status;
use crate::shim::history::Record;
use crate::shim::memos::{Memo, Scratch};
use crate::shim::words::Search;
use crate::stack::Stack;

impl Dispatch<'_> {
    /// `why` is given if it only holds for this launch.
    #[inline(never)]
    pub(super) fn watched(&self, memo: &mut Memo, scratch: &mut Scratch, why: Option<&WhyWatched>) -> Status {
        let Self { session, context, request, number, .. } = *self;
        let is_filtered = matches!(why, Some(WhyWatched::Filtered));
        let lane = if is_filtered { None } else { scratch.lane(session, context, request.stream).ok() };
        let search = memo.search.get_or_insert_with(|| Search::new(memo.loaded.function));
        let words = search.words(request.arguments, &session.buffers.regions);
        let mut record = Record::new(number, memo.listing.name, request.shape, Stack::default(), words);
        (record.lane, record.is_watched) = (lane, true);
        let status = match lane {
            Some(lane) => self.in_lane(memo, scratch, lane, record),
            None => self.unmarked(Record { stack: memo.stack.capture(), ..record }),
        };
        if (why.is_some() || memo.watched_launches == 0) && status.is_ok() {
            why.or(memo.loaded.kernel(session).err()).inspect(|why| memo.loaded.announce_watched(session, why));
        }
        memo.watched_launches += u64::from(status.is_ok() && lane.is_some());
        status
    }

    #[cold]
    fn unmarked(&self, record: Record) -> Status {
        self.session.owed_markers.pay();
        self.session.history.push(record);
        let status = (self.submit)(self.request.function, self.request.arguments);
        self.finish(status, None);
        status
    }

    fn in_lane(&self, memo: &mut Memo, scratch: &mut Scratch, lane: &'static Lane, mut record: Record) -> Status {
        let Self { session, context, request, number, .. } = *self;
        // With no pointer among the words, a launch that looks the same might have other buffers.
        let work = (memo.is_dense && record.words.iter().any(|&(_, word)| word != 0)).then(|| record.work());
        let last = work.and_then(|work| scratch.dense_launch(work));
        // The processor walks the stack while it waits for that lookup.
        record.stack = memo.stack.capture();
        let is_harmless = last.is_some_and(|last| last.has_same_buffers(session));
        let can_share = scratch.run.extend(&session.owed_markers, lane, (!is_harmless).then(|| record.likeness()));
        if !last.is_some_and(|last| last.lasts(session)) {
            let exposure = session.expose_zones(context, lane, &record, &mut scratch.seen_pointers);
            work.into_iter().for_each(|work| scratch.note_dense_launch(work, exposure));
        }
        let look = session.plan_look(context, &record, memo.watched_launches, is_harmless);
        (record.shares_marker, record.is_looked_after) = (lane.is_owed_marker(), look.is_some());
        session.history.push(record);
        let status = (self.submit)(request.function, request.arguments);
        look.filter(|_| status.is_ok()).and_then(|look| look.queue(context, lane, number));
        // A launch that is timed needs a marker of its own.
        if can_share && status.is_ok() && !session.times_launches(context) {
            session.owed_markers.owe(context, lane, number);
        } else {
            self.finish(status, Some(lane));
        }
        status
    }
}
