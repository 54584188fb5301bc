//! A launch: validate it, choose its tier, and dispatch it.

use std::sync::Arc;

use crate::finding::Launch;
use crate::kernel::{Kernel, WhyWatched};
use crate::launch::{Arguments, Plan, Shape, Violation};
use crate::proof::Workspace;
use crate::shim::buffers::Seen;
use crate::shim::context::Context;
use crate::shim::device::Lane;
use crate::shim::dispatch::Call;
use crate::shim::ffi::{
    CLUSTER_ATTRIBUTE, COOPERATIVE_ATTRIBUTE, Dimensions, Handle, LaidOut, LaunchConfig, RawArguments, Status,
};
use crate::shim::history::{self, Record, Words};
use crate::shim::kernels::Loaded;
use crate::shim::memos::{Memo, Scratch, with_thread_state};
use crate::shim::session::Session;
use crate::shim::variants::refused;
use crate::shim::{driver, stacks};
use crate::tally::Counter;

#[derive(Clone, Copy)]
pub struct Request {
    pub function: Handle,
    pub shape: Shape,
    pub stream: Handle,
    pub arguments: RawArguments,
    pub is_cooperative: bool,
    pub cluster: Option<[u32; 3]>,
}

/// Calls the driver with another function and arguments, and all else as the program gave it.
type Submit<'s> = &'s dyn Fn(Handle, RawArguments) -> Status;

impl Request {
    pub fn new(function: Handle, dimensions: Dimensions, stream: Handle, arguments: RawArguments) -> Self {
        Self { function, shape: dimensions.into(), stream, arguments, is_cooperative: false, cluster: None }
    }

    pub fn configured(call: &Call, config: &LaunchConfig, function: Handle, arguments: RawArguments) -> Self {
        let mut request = Self::new(function, config.dimensions, call.stream(config.stream), arguments);
        for attribute in (0..config.attribute_count as usize).filter_map(|index| config.attributes.nth(index)) {
            match (attribute.id, attribute.value) {
                (COOPERATIVE_ATTRIBUTE, [is_set, ..]) => request.is_cooperative = is_set != 0,
                (CLUSTER_ATTRIBUTE, [x, y, z, ..]) => request.cluster = Some([x, y, z]),
                _ => {}
            }
        }
        request
    }
}

pub(super) struct Dispatch<'d> {
    pub session: &'static Session,
    pub context: &'static Context,
    pub request: &'d Request,
    pub submit: Submit<'d>,
    pub number: u64,
}

pub fn run(session: &'static Session, call: &Call, request: &Request, submit: Submit) -> Status {
    let original = || {
        session.owed_markers.pay();
        submit(request.function, request.arguments)
    };
    let Some(context) = session.context() else { return original() };
    with_thread_state(|state| {
        let Some((memo, scratch)) = state.memo(session, context, request.function) else { return original() };
        // Nothing is done for a watched launch that would be wrong if the driver then refused it.
        let is_valid =
            memo.kernel.is_none() || memo.valid_shape == Some(request.shape) || is_valid(context, memo, request.shape);
        // A captured launch is left as it is, and gets its tier each time its graph is launched.
        let is_captured = session.is_capturing(request.stream);
        let dispatch =
            Dispatch { session, context, request, submit, number: session.history.number((!is_captured).into()) };
        if is_captured && !session.buffers.read().blocks.is_empty() {
            note_captured_blocks(session, memo, request);
        }
        // The driver refuses an invalid launch itself, with its own code and side effects.
        let status = if is_valid && !is_captured { dispatch.in_best_tier(memo, scratch) } else { original() };
        if !status.is_ok() {
            dispatch.explain_refusal(call, &memo.loaded, status);
        }
        status
    })
}

/// By the time of a replay, a pool will have handed the same addresses out as other blocks.
#[cold]
fn note_captured_blocks(session: &Session, memo: &Memo, request: &Request) -> Option<()> {
    let kernel = memo.kernel.as_ref()?;
    let arguments = request.arguments.laid_out(&kernel.parameter_offsets)?;
    let pointers = kernel.summary.pointers.iter().map(|(pointer, _)| arguments.read(pointer.index, pointer.offset, 8));
    session.buffers.change(|memory| pointers.for_each(|pointer| memory.blocks.capture(memo.loaded.function, pointer)));
    Some(())
}

#[inline(never)]
fn is_valid(context: &Context, memo: &mut Memo, shape: Shape) -> bool {
    let fits = |memo: &Memo| context.limits.check(&memo.limits, &shape).is_ok().then_some(shape);
    memo.valid_shape = fits(memo).or_else(|| {
        // The kernel's attributes may have been changed in a way that no hook saw.
        (memo.limits, memo.variant) = (memo.loaded.limits().unwrap_or(memo.limits), None);
        fits(memo)
    });
    memo.valid_shape.is_some()
}

impl Memo {
    /// What the device must check in this launch, and so its tier.
    pub fn plan(
        &mut self,
        seen: Seen,
        kernel: &Kernel,
        shape: &Shape,
        arguments: &LaidOut,
        workspace: &mut Workspace,
    ) -> (Arc<Plan>, Counter) {
        let settings = &seen.session.settings;
        let plan =
            self.planner.plan(&kernel.summary, shape, arguments, &seen, (!settings.no_proofs).then_some(workspace));
        let tier = if plan.is_proved && !kernel.uses_heap { Counter::Proved } else { Counter::Checked };
        if settings.verbose {
            self.loaded.announce(kernel, &plan, tier);
        }
        (plan, tier)
    }

    /// The values of the kernel's pointers in the launch that was last planned.
    pub fn pointer_words(&self, kernel: &Kernel) -> Words {
        let pointers = kernel.summary.pointers.iter().enumerate();
        pointers
            .map(|(position, (pointer, _))| (pointer.index as u16, self.planner.pointer(&kernel.summary, position)))
            .collect()
    }
}

impl Dispatch<'_> {
    fn in_best_tier(&self, memo: &mut Memo, scratch: &mut Scratch) -> Status {
        let (tier, status) = match &memo.kernel {
            _ if memo.is_filtered || !self.session.takes_turn() => {
                self.only_watched(memo, scratch, WhyWatched::Filtered)
            }
            None => (Counter::Watched, self.watched(memo, scratch, None)),
            Some(kernel) => {
                let outcome = self.proved_or_checked(&Arc::clone(kernel), memo, scratch);
                outcome.unwrap_or_else(|why| self.only_watched(memo, scratch, why))
            }
        };
        self.session.reporter.count_launches(&memo.listing, tier, status.is_ok().into());
        status
    }

    #[cold]
    fn only_watched(&self, memo: &mut Memo, scratch: &mut Scratch, why: WhyWatched) -> (Counter, Status) {
        (Counter::Watched, self.watched(memo, scratch, Some(&why)))
    }

    #[inline]
    fn proved_or_checked(
        &self,
        kernel: &Arc<Kernel>,
        memo: &mut Memo,
        scratch: &mut Scratch,
    ) -> Result<(Counter, Status), WhyWatched> {
        let Self { session, context, request, .. } = *self;
        session.owed_markers.pay_unless_beside(request.stream);
        let Some(arguments) = request.arguments.laid_out(&kernel.parameter_offsets) else {
            return Err(WhyWatched::OddArguments);
        };
        let seen = Seen { session, context, replayed: None };
        let (plan, tier) = memo.plan(seen, kernel, &request.shape, &arguments, &mut scratch.workspace);
        let is_plain = !kernel.may_fault && !session.times_launches(context) && !session.pool_uses.has_pools();
        if tier == Counter::Proved && is_plain {
            return Ok((tier, (self.submit)(request.function, request.arguments)));
        }
        self.with_record(memo, scratch, kernel, &arguments, &plan, tier).map(|status| (tier, status))
    }

    /// For a launch that a report may have to name.
    #[inline(never)]
    fn with_record(
        &self,
        memo: &mut Memo,
        scratch: &mut Scratch,
        kernel: &Arc<Kernel>,
        arguments: &LaidOut,
        plan: &Plan,
        tier: Counter,
    ) -> Result<Status, WhyWatched> {
        let Self { session, context, request, .. } = *self;
        let words = memo.pointer_words(kernel);
        let borrowed = session.pool_uses.borrowed(session, request.stream, &words, plan);
        let is_marked = kernel.may_fault || session.times_launches(context) || !borrowed.is_empty();
        if tier == Counter::Proved && !is_marked {
            return Ok((self.submit)(request.function, request.arguments));
        }
        session.owed_markers.pay();
        let lane = scratch.lane(session, context, request.stream).map_err(refused)?;
        let record = Record::new(self.number, memo.listing.name, request.shape, memo.stack.capture(), words);
        let record = Record { lane: is_marked.then_some(lane), ..record };
        session.pool_uses.note(&borrowed, &record, kernel);
        session.history.push(record);
        let status = if tier == Counter::Proved {
            (self.submit)(request.function, request.arguments)
        } else {
            let variant = memo.variant_for(session, context, plan, &request.shape, request.is_cooperative)?;
            let table = variant.table(session, context, lane, plan).map_err(refused)?;
            let status = variant.with_arguments(arguments, plan, history::tag(self.number), table, |all| {
                (self.submit)(variant.function, all)
            });
            // Whatever the rewritten kernel cannot do, the original still may.
            Some(status).filter(|status| status.is_ok() || status.is_sticky()).ok_or_else(|| refused(status))?
        };
        self.finish(status, is_marked.then_some(lane));
        Ok(status)
    }

    pub(super) fn finish(&self, status: Status, lane: Option<&Lane>) {
        match lane {
            _ if !status.is_ok() => self.session.history.forget(self.number),
            Some(lane) => lane.mark(self.number),
            None => {}
        }
    }

    #[cold]
    fn explain_refusal(&self, call: &Call, loaded: &Loaded, status: Status) {
        let Self { session, context, request: Request { shape, cluster, .. }, .. } = self;
        let required_cluster =
            || [11, 12, 13].map(|attribute| driver::function_attribute(loaded.function, attribute).unwrap_or(1).max(1));
        let violation = match (status, loaded.limits().map(|limits| context.limits.check(&limits, shape))) {
            _ if status.is_sticky() => return,
            (_, Ok(Err(violation))) => violation,
            (Status::INVALID_CLUSTER, _) => Violation::of_cluster(shape, cluster.unwrap_or_else(required_cluster)),
            (Status::COOPERATIVE_TOO_LARGE, _) => {
                let each = driver::blocks_per_multiprocessor(
                    loaded.function,
                    shape.threads_per_block() as u32,
                    shape.dynamic_shared,
                );
                Violation::of_cooperative_grid(shape, u64::from(each.unwrap_or(0)) * u64::from(context.multiprocessors))
            }
            (Status::INVALID_VALUE | Status::OUT_OF_RESOURCES, _) => {
                Violation::unexplained(&driver::error_name(status))
            }
            _ => return,
        };
        call.mark_explained();
        let stack = stacks::capture();
        let launch = Launch { kernel: &loaded.name, number: self.number, shape: *shape, stack: &stack, node: None };
        session.error((&loaded.name, stack), |narrator| narrator.invalid_launch(&launch, violation));
    }
}
