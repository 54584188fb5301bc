//! All that is known about one kernel before any launch.

use serde::{Deserialize, Serialize};

use crate::analysis::{Analysis, Coverage, Guarded, Site, SiteSet};
use crate::instrument::{self, Policy, Rewritten};
use crate::program::{Program, Unsupported};
use crate::proof::Summary;
use crate::ptx::Module;
use crate::source::{Place, is_system_header};

#[derive(Serialize, Deserialize)]
pub struct Kernel {
    pub name: String,
    pub summary: Summary,
    pub sites: Vec<Site>,
    call_places: Vec<Option<Place>>,
    /// Where each parameter starts in a packed buffer, and last where they end.
    pub parameter_offsets: Vec<u64>,
    pub parameter_sizes: Vec<usize>,
    pub coverage: Coverage,
    /// The opcodes of memory instructions that get no check, sorted.
    pub unchecked_opcodes: Vec<String>,
    pub uses_heap: bool,
    pub may_fault: bool,
    pub is_debug: bool,
    pub is_recursive: bool,
    /// It uses `setmaxnreg`, which counts on how many registers it starts with.
    pub resizes_registers: bool,
}

/// Why a kernel only gets watched, with the way out where there is one.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
pub enum WhyWatched {
    #[error("it has no PTX for sm_{0}; build with -arch=sm_{0}, or add -gencode arch=compute_{0},code=compute_{0}")]
    NoPtxFor(u32),
    #[error("it has machine code only; build with -arch=sm_XX or -lineinfo, either of which embeds PTX")]
    NoPtx,
    #[error("it belongs to an NVIDIA library, which may not be modified")]
    VendorLibrary,
    #[error("its module was loaded in a way that cuguard does not see")]
    UnknownModule,
    #[error("its image could not be read: {0}")]
    Image(#[from] crate::image::ImageError),
    #[error(transparent)]
    Unsupported(#[from] Unsupported),
    #[error("the driver refused its rewritten form: {0}")]
    Refused(String),
    #[error("its graph node cannot be updated")]
    FixedNode,
    #[error("the driver does not expose its variable `{0}`")]
    HiddenVariable(String),
    #[error("the launch's arguments do not match its parameters")]
    OddArguments,
    #[error("a kernel or launch filter leaves it out")]
    Filtered,
    #[error("it is recursive, and the deeper stack that checks need would take too much memory")]
    StackTooDeep,
    #[error("cuguard failed on it; please report that")]
    Internal,
}

impl Kernel {
    pub fn analyse(modules: &[Module], name: &str) -> Result<Self, Unsupported> {
        let program = Program::link(modules, name)?;
        instrument::spare_words(&program)?;
        let analysis = Analysis::of(&program);
        let parameters = &program.functions[0].text.parameters;
        Ok(Self {
            name: name.into(),
            summary: Summary::of(&program, &analysis),
            parameter_offsets: instrument::parameter_offsets(parameters),
            parameter_sizes: parameters.iter().map(|parameter| parameter.size.unwrap_or(0) as usize).collect(),
            coverage: analysis.coverage(),
            unchecked_opcodes: analysis.unchecked_opcodes(&program),
            uses_heap: instrument::uses_heap(&program),
            may_fault: analysis.may_fault(&program),
            resizes_registers: program.uses(&["setmaxnreg"]),
            is_recursive: analysis.is_recursive(),
            is_debug: program.module.is_debug,
            sites: analysis.sites,
            call_places: analysis.call_places,
        })
    }

    /// Analyses the kernel again: that costs far less than compiling the result, and saves keeping the program.
    pub fn rewrite(&self, modules: &[Module], checked: &SiteSet, policy: Policy) -> Result<Rewritten, Unsupported> {
        let program = Program::link(modules, &self.name)?;
        Rewritten::of(&program, &Analysis::of(&program), checked, policy)
    }

    /// The position among the kernel's pointers of the one that a site's address comes from.
    pub fn pointer_of(&self, site: usize) -> Option<usize> {
        let Guarded::Argument(pointer) = self.sites.get(site)?.guarded else { return None };
        self.summary.pointers.iter().position(|each| each.0 == pointer)
    }

    /// Whether any of the sites is checked against bounds that are found or carried at run time.
    pub fn chases_pointers(&self, sites: &SiteSet) -> bool {
        sites.ones().any(|site| matches!(self.sites[site].guarded, Guarded::Travelling | Guarded::Anything))
    }

    /// The positions of the pointers that any of the sites may be checked against.
    pub fn pointers_used_by(&self, sites: &SiteSet) -> Vec<usize> {
        if sites.ones().any(|site| self.sites[site].guarded == Guarded::Travelling) {
            return (0..self.summary.pointers.len()).collect();
        }
        Vec::from_iter(std::collections::BTreeSet::from_iter(sites.ones().filter_map(|site| self.pointer_of(site))))
    }

    /// A site's line; inside a toolkit function that was not inlined, that of the user's call.
    pub fn place(&self, site: usize, caller: u32) -> Option<Place> {
        let own = self.sites.get(site)?.place.as_ref();
        let call = (caller as usize).checked_sub(1).and_then(|call| self.call_places.get(call)?.as_ref());
        own.filter(|own| !is_system_header(&own.file)).or(call).or(own).cloned()
    }
}
