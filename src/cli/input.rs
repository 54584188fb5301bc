//! The file that `inspect` and `instrument` read.

use std::collections::HashSet;
use std::path::PathBuf;

use anyhow::{Context, Result};
use cuguard::image::{Image, Wanted};
use cuguard::kernel::WhyWatched;
use cuguard::program::{Program, Unsupported};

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

impl Input {
    /// Visits each kernel once, by its mangled name.
    pub fn each_kernel(&self, visit: impl FnMut(&str, Result<Program, WhyWatched>)) -> Result<()> {
        self.read(visit).with_context(|| self.file.display().to_string())
    }

    fn read(&self, mut visit: impl FnMut(&str, Result<Program, WhyWatched>)) -> Result<()> {
        let bytes = std::fs::read(&self.file)?;
        let (images, mut seen) = (Image::all_in(&bytes)?, HashSet::new());
        for image in &images {
            let modules = image.modules(Wanted::UpTo(self.arch.unwrap_or(u32::MAX)))?;
            if let Some(architecture) = self.arch.filter(|_| modules.is_empty() && image.has_ptx()) {
                anyhow::ensure!(
                    !image.compiled_kernels()?.is_empty(),
                    "its PTX is all for GPUs newer than sm_{architecture}"
                );
            }
            for name in modules.iter().flat_map(|module| module.kernels()).filter(|name| seen.insert((*name).clone())) {
                match Program::link(&modules, name) {
                    Err(Unsupported::Syntax(error)) => return Err(error.into()),
                    program => visit(name, program.map_err(WhyWatched::from)),
                }
            }
        }
        for image in &images {
            let why = self.arch.filter(|_| image.has_ptx()).map_or(WhyWatched::NoPtx, WhyWatched::NoPtxFor);
            image
                .compiled_kernels()?
                .into_iter()
                .filter(|name| seen.insert(name.clone()))
                .for_each(|name| visit(&name, Err(why.clone())));
        }
        Ok(())
    }
}
