//! Graphs. The program's own graph is never changed: only its executable is, just before each launch that needs it.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::copies;
use super::graph_nodes::{self, KernelWork, Node, Occasion, Work};
use super::loading::on_success;
use crate::kernel::WhyWatched;
use crate::memory::Block;
use crate::shim::dispatch::Call;
use crate::shim::driver;
use crate::shim::ffi::{Handle, KernelNode, Ptr, Status};
use crate::shim::history::Record;
use crate::shim::roster::Listing;
use crate::shim::session::Session;
use crate::shim::stacks;
use crate::stack::Event;
use crate::tally::Counter;

/// Such an executable would have to be uploaded again after each change.
const DEVICE_LAUNCH_FLAG: u64 = 4;

/// The nodes of one kernel that are in one tier.
struct Share {
    listing: Listing,
    tier: Counter,
    nodes: u64,
}

#[derive(Default)]
struct Executable {
    graph: Handle,
    nodes: Vec<Node>,
    /// The nodes that each handle stands for: one, or a child graph's. Made when first needed.
    positions: FxHashMap<Handle, SmallVec<[usize; 1]>>,
    /// The driver's epoch and the stream for which the nodes were last decided.
    decided_for: Option<(u64, Handle)>,
    /// The buffers' epoch at the last launch.
    epoch: u64,
    /// The addresses that the nodes use, each with what is live of the pool's block there. Made when first needed.
    blocks: Option<Vec<(u64, Option<Range<u64>>)>>,
    /// How many kernel nodes are enabled.
    kernels: usize,
    /// Those nodes by the address of their kernel's name and by tier, so that a launch need not visit each.
    tiers: FxHashMap<(usize, u8), Share>,
    /// The first kernel that could kill the context, to stand for the graph.
    suspect: Option<Record>,
    has_bad_copy: bool,
    first_number: Arc<AtomicU64>,
}

#[derive(Default)]
pub struct Graphs {
    executables: Mutex<FxHashMap<Handle, Arc<Mutex<Executable>>>>,
    /// For each graph whose nodes executables need: how many do, and whether the program has destroyed it.
    kept: Mutex<FxHashMap<Handle, (usize, bool)>>,
}

impl Graphs {
    fn change(&self, status: Status, executable: Handle, change: impl FnOnce(&mut Executable)) -> Status {
        let found = self.executables.lock().get(&executable).cloned();
        if let Some(mut executable) = found.as_ref().filter(|_| status.is_ok()).map(|found| found.lock()) {
            executable.decided_for = None;
            change(&mut executable);
        }
        status
    }
}

fn read(session: &Session, call: &Call, graph: Handle) -> Vec<Node> {
    let mut nodes = Vec::new();
    if let Err(status) = graph_nodes::read(session, &call.event(), graph, None, &mut nodes) {
        session.reporter.gap(
            None,
            format!("part of a graph is not checked: reading it failed with {}", driver::error_name(status)),
        );
    }
    nodes
}

fn discard(session: &Session, work: Work) {
    if let Work::Kernel(kernel) = work {
        session.history.set_node(kernel.tag, None);
    }
}

pub fn instantiated(
    session: &Session,
    call: &Call,
    status: Status,
    out: Ptr<Handle>,
    graph: Handle,
    flags: u64,
) -> Status {
    on_success(status, out, |handle| {
        let mut nodes = read(session, call, graph);
        nodes.iter_mut().filter(|_| flags & DEVICE_LAUNCH_FLAG != 0).for_each(|node| node.handle = None);
        session.graphs.kept.lock().entry(graph).or_default().0 += 1;
        session
            .graphs
            .executables
            .lock()
            .insert(handle, Arc::new(Mutex::new(Executable { graph, nodes, ..Executable::default() })));
    })
}

pub fn updated(session: &Session, call: &Call, status: Status, executable: Handle, graph: Handle) -> Status {
    session.graphs.change(status, executable, |executable| {
        let old = std::mem::replace(&mut executable.nodes, read(session, call, graph));
        executable.positions.clear();
        // The driver pairs nodes by their place in the graph. Only if both list them alike is that pairing known.
        let is_alike = old.iter().map(|node| &node.structure).eq(executable.nodes.iter().map(|node| &node.structure));
        executable.nodes.iter_mut().for_each(|node| node.handle = None);
        for (new, old) in executable.nodes.iter_mut().zip(&old).filter(|_| is_alike) {
            (new.handle, new.parent, new.is_enabled) = (old.handle, old.parent, old.is_enabled);
        }
        old.into_iter().for_each(|node| discard(session, node.work));
    })
}

/// `given` is the node's new kernel; with none, what the node or its child graph does is no longer known.
pub fn node_changed(
    session: &Session,
    status: Status,
    executable: Handle,
    handle: Handle,
    given: Option<KernelNode>,
) -> Status {
    session.graphs.change(status, executable, |executable| {
        for position in executable.positions_of(handle) {
            let node = &mut executable.nodes[position];
            let work =
                given.and_then(|given| KernelWork::new(session, handle, &given)).map_or(Work::Other, Work::Kernel);
            if let (Work::Kernel(old), Work::Other) = (&node.work, &work) {
                old.loaded.announce_watched(session, &WhyWatched::FixedNode);
            }
            discard(session, std::mem::replace(&mut node.work, work));
        }
    })
}

pub fn node_enabled(session: &Session, status: Status, executable: Handle, handle: Handle, is_enabled: bool) -> Status {
    session.graphs.change(status, executable, |executable| {
        executable
            .positions_of(handle)
            .into_iter()
            .for_each(|position| executable.nodes[position].is_enabled = is_enabled);
    })
}

pub fn node_destroyed(session: &Session, status: Status, handle: Handle) -> Status {
    let executables: Vec<_> = session.graphs.executables.lock().values().filter(|_| status.is_ok()).cloned().collect();
    for executable in executables {
        let is_gone = |node: &&mut Node| node.handle == Some(handle) || node.parent == Some(handle);
        let mut executable = executable.lock();
        executable.nodes.iter_mut().filter(is_gone).for_each(|node| node.handle = None);
        executable.positions.clear();
    }
    status
}

/// An executable's nodes are named by those of its graph, so that lives as long as the executable.
pub fn destroy(session: &Session, graph: Handle, real: impl FnOnce() -> Status) -> Status {
    let was_destroyed =
        session.graphs.kept.lock().get_mut(&graph).map(|(_, is_destroyed)| std::mem::replace(is_destroyed, true));
    was_destroyed.map_or_else(real, |was_destroyed| if was_destroyed { Status::INVALID_VALUE } else { Status::SUCCESS })
}

pub fn destroy_executable(session: &Session, handle: Handle, real: impl FnOnce() -> Status) -> Status {
    let executable = session.graphs.executables.lock().remove(&handle);
    let status = real();
    let Some(Executable { graph, nodes, .. }) = executable.map(|executable| std::mem::take(&mut *executable.lock()))
    else {
        return status;
    };
    nodes.into_iter().for_each(|node| discard(session, node.work));
    let mut kept = session.graphs.kept.lock();
    kept.entry(graph).and_modify(|(users, _)| *users -= 1);
    if kept.get(&graph).is_some_and(|(users, _)| *users == 0)
        && kept.remove(&graph).is_some_and(|(_, is_destroyed)| is_destroyed)
    {
        driver::destroy_graph(graph);
    }
    status
}

impl Executable {
    fn positions_of(&mut self, handle: Handle) -> SmallVec<[usize; 1]> {
        if self.positions.is_empty() {
            for (position, node) in self.nodes.iter().enumerate() {
                node.handle
                    .into_iter()
                    .chain(node.parent)
                    .for_each(|name| self.positions.entry(name).or_default().push(position));
            }
        }
        self.positions.get(&handle).cloned().unwrap_or_default()
    }

    /// Pools change their blocks between any two launches, but seldom those that a graph uses.
    fn has_same_blocks(&self, session: &Session) -> bool {
        let memory = session.buffers.read();
        let is_same = |(address, live): &(u64, _)| memory.blocks.find(*address).map(Block::live) == *live;
        self.blocks.as_ref().is_some_and(|blocks| blocks.iter().all(is_same))
    }

    fn note_blocks(&mut self, session: &Session) {
        let addresses: BTreeSet<_> = self.nodes.iter().flat_map(|node| node.work.addresses()).collect();
        let blocks = &session.buffers.read().blocks;
        let outside = addresses.into_iter().filter(|&address| !blocks.is_in_graph(address));
        self.blocks = Some(outside.map(|address| (address, blocks.find(address).map(Block::live))).collect());
    }

    fn bring_up_to_date(&mut self, session: &'static Session, call: &Call, executable: Handle, stream: Handle) {
        let (now, epoch) = ((session.buffers.driver_epoch(), stream), session.buffers.epoch());
        let is_same_epoch = std::mem::replace(&mut self.epoch, epoch) == epoch;
        if self.decided_for.replace(now) != Some(now) {
            self.decide(session, call, executable, stream);
            self.blocks = None;
        } else if !is_same_epoch && !self.has_same_blocks(session) {
            self.decide(session, call, executable, stream);
            self.note_blocks(session);
        }
    }

    fn decide(&mut self, session: &'static Session, call: &Call, executable: Handle, stream: Handle) {
        let event = Event { call: call.name(), stack: stacks::in_program() };
        let occasion = Occasion { session, executable, stream, event: &event, first_number: &self.first_number };
        (self.kernels, self.tiers, self.suspect, self.has_bad_copy) = Default::default();
        for node in self.nodes.iter_mut().filter(|node| node.is_enabled) {
            match &mut node.work {
                Work::Kernel(kernel) => {
                    self.kernels += 1;
                    let position = self.kernels;
                    kernel.decide(&occasion, node.handle, position);
                    let (listing, tier) = (kernel.loaded.listing, kernel.tier);
                    let share = self.tiers.entry((listing.name.as_ptr().addr(), tier as u8));
                    share.or_insert(Share { listing, tier, nodes: 0 }).nodes += 1;
                    if kernel.may_fault || kernel.tier == Counter::Watched || session.times_launches(kernel.context) {
                        self.suspect.get_or_insert_with(|| kernel.record(&event, position));
                    }
                }
                Work::Copy(spans) => self.has_bad_copy |= copies::report_misuse(session, spans, || event),
                Work::Other => {}
            }
        }
    }
}

pub fn launch(
    session: &'static Session,
    call: &Call,
    handle: Handle,
    stream: Handle,
    real: impl FnOnce() -> Status,
) -> Status {
    let found = session.graphs.executables.lock().get(&handle).cloned();
    let Some(mut executable) = found.as_ref().filter(|_| !session.is_capturing(stream)).map(|found| found.lock())
    else {
        return real();
    };
    executable.bring_up_to_date(session, call, handle, stream);
    if executable.has_bad_copy {
        call.mark_explained();
        return Status::INVALID_VALUE;
    }
    let first = session.history.number(executable.kernels as u64);
    executable.first_number.store(first, Relaxed);
    let status = real();
    if status.is_ok() {
        for Share { listing, tier, nodes } in executable.tiers.values() {
            session.reporter.count_launches(listing, *tier, *nodes);
        }
        if let Some(suspect) = &executable.suspect
            && let Some(device) = session.context().and_then(|context| context.device(session).ok())
        {
            let (number, lane) = (first + suspect.node.unwrap_or(1) as u64 - 1, device.lane(stream));
            session.history.push(Record { number, lane: Some(lane), ..suspect.clone() });
            lane.mark(number);
        }
    }
    status
}
