//! The file that `inspect` and `instrument` read.

use std::collections::HashSet;
use std::path::PathBuf;

use anyhow::{Context, Result};
use cuguard::image::{Image, Wanted};
use cuguard::kernel::WhyWatched;
use cuguard::program::{Program, Unsupported};
use rayon::prelude::*;

#[derive(clap::Args)]
pub struct Input {
    /// PTX, a fatbin, a cubin, or a program, library or object file
    pub file: PathBuf,

    /// Take the PTX that suits this GPU, such as sm_90 [default: the newest in the file]
    #[arg(long, value_parser = parse_architecture)]
    arch: Option<u32>,
}

fn parse_architecture(name: &str) -> Result<u32, String> {
    let number =
        name.strip_prefix("sm_").or_else(|| name.strip_prefix("compute_")).unwrap_or(name).trim_end_matches(['a', 'f']);
    number
        .parse()
        .ok()
        .filter(|number| (30..1000).contains(number))
        .ok_or_else(|| "expected an architecture such as sm_90".into())
}

/// What to make of a kernel, given its position in the file.
type Work<'w, T> = &'w (dyn Fn(usize, Program) -> Result<T, Unsupported> + Sync);

impl Input {
    /// Each kernel once, by its mangled name. They are worked on in parallel.
    pub fn map_kernels<T: Send>(&self, work: Work<T>) -> Result<Vec<(String, Result<T, WhyWatched>)>> {
        self.read(work).with_context(|| self.file.display().to_string())
    }

    fn read<T: Send>(&self, work: Work<T>) -> Result<Vec<(String, Result<T, WhyWatched>)>> {
        let bytes = std::fs::read(&self.file)?;
        let (images, mut seen, mut kernels) = (Image::all_in(&bytes)?, HashSet::new(), Vec::new());
        for image in &images {
            let modules = image.modules(Wanted::UpTo(self.arch.unwrap_or(u32::MAX)))?;
            if let Some(architecture) = self.arch.filter(|_| modules.is_empty() && image.has_ptx()) {
                anyhow::ensure!(
                    !image.compiled_kernels()?.is_empty(),
                    "its PTX is all for GPUs newer than sm_{architecture}"
                );
            }
            let names = Vec::from_iter(
                modules.iter().flat_map(|module| module.kernels()).filter(|name| seen.insert((*name).clone())),
            );
            let earlier = kernels.len();
            let work_on =
                |(position, name): (usize, &&String)| work(earlier + position, Program::link(&modules, name)?);
            let outcomes: Vec<_> = names.par_iter().enumerate().map(work_on).collect();
            for (name, outcome) in names.into_iter().zip(outcomes) {
                match outcome {
                    Err(Unsupported::Syntax(error)) => return Err(error.into()),
                    outcome => kernels.push((name.clone(), outcome.map_err(WhyWatched::from))),
                }
            }
        }
        for image in &images {
            let why = self.arch.filter(|_| image.has_ptx()).map_or(WhyWatched::NoPtx, WhyWatched::NoPtxFor);
            let compiled = image.compiled_kernels()?.into_iter().filter(|name| seen.insert(name.clone()));
            kernels.extend(compiled.map(|name| (name, Err(why.clone()))));
        }
        Ok(kernels)
    }
}
