//! Facts about a program: control flow, values, accesses and where their addresses come from.

pub mod access;
pub mod affine;
pub mod bits;
pub mod flow;
pub mod origin;
mod semantics;
mod sites;
mod ssa;
pub mod value;

pub use sites::{Coverage, Guarded, PointerParameter, Site, SiteSet};
pub use ssa::{Call, Ssa};

use serde::{Deserialize, Serialize};

use self::affine::Affine;
use self::flow::Flow;
use self::origin::Origins;
use self::value::ValueId;
use crate::program::Program;
use crate::source::Place;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FunctionFacts {
    pub flow: Flow,
    pub ssa: Ssa,
    pub forms: Vec<Affine>,
    /// For each phi that is a loop counter, what one iteration adds to it.
    pub steps: Vec<Option<ValueId>>,
    pub origins: Origins,
    /// The site of the first access; the others follow in order.
    pub first_site: usize,
    /// The position of the first call in [`Analysis::call_places`].
    pub first_call: usize,
}

pub struct Analysis {
    /// In the order of the program's functions.
    pub functions: Vec<FunctionFacts>,
    pub sites: Vec<Site>,
    pub call_places: Vec<Option<Place>>,
    /// For each function, the parameters that addresses are derived from, in it or in what it calls.
    pub pointer_parameters: Vec<Vec<PointerParameter>>,
}

impl Analysis {
    pub fn of(program: &Program) -> Self {
        let (mut functions, mut sites, mut call_places) = (Vec::new(), Vec::new(), Vec::new());
        for (index, function) in program.functions.iter().enumerate() {
            let flow = Flow::of(function);
            let mut ssa = ssa::run(program, index, &flow);
            let forms = affine::run(&ssa.values);
            let origins = Origins::trace(program, index, &ssa, &forms);
            let steps = affine::steps(&mut ssa.values, &flow, &forms);
            let facts = FunctionFacts {
                flow,
                ssa,
                forms,
                steps,
                origins,
                first_site: sites.len(),
                first_call: call_places.len(),
            };
            call_places.extend(facts.ssa.calls.iter().map(|call| sites::place(function, call.line)));
            sites.extend(facts.ssa.accesses.iter().map(|access| Site::describe(program, index, &facts, access)));
            functions.push(facts);
        }
        Self { pointer_parameters: sites::pointer_parameters(&functions), functions, sites, call_places }
    }
}
