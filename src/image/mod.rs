//! Finds the PTX in whatever a program loads or a user hands over.

mod cubin;
mod fatbin;

use std::borrow::Cow;

pub use cubin::elf_length;
pub use fatbin::{HEADER_BYTES as FATBIN_HEADER_BYTES, is_fatbin, length as fatbin_length};
use object::{Object, ObjectSection};
use serde::{Deserialize, Serialize};

use crate::cache::Key;
use crate::ptx::{Module, SyntaxError};
use crate::source::decode;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
pub enum ImageError {
    #[error("this is not PTX, a cubin, a fatbin or a program")]
    Foreign,
    #[error("the file holds no CUDA device code")]
    NoDeviceCode,
    #[error("damaged {0}")]
    Damaged(String),
    #[error(transparent)]
    Syntax(#[from] SyntaxError),
}

impl From<object::Error> for ImageError {
    fn from(error: object::Error) -> Self {
        Self::Damaged(format!("program or cubin: {error}"))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Format {
    Ptx,
    Cubin,
}

/// The device code of one source file for one architecture.
#[derive(Clone, Debug, Hash)]
struct Code<'a> {
    format: Format,
    /// Unknown for a bare PTX or cubin file, which offers no choice.
    architecture: Option<u32>,
    /// Built for `sm_90a`, `sm_100f` or the like.
    is_specific: bool,
    payload: fatbin::Payload<'a>,
}

/// What becomes one module: a source file's code for each architecture, or several files' under `-rdc`.
#[derive(Clone, Debug)]
pub struct Image<'a> {
    files: Vec<Vec<Code<'a>>>,
}

/// Which of an image's PTX is wanted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Wanted {
    /// What a running kernel was compiled from. PTX for another architecture may take other `#if` branches.
    Source { architecture: u32, device: u32 },
    /// The newest that this architecture could run.
    UpTo(u32),
}

impl Wanted {
    /// The lowest and the highest architecture of the PTX, and that of the device.
    fn range(self) -> (u32, u32, u32) {
        match self {
            Self::Source { architecture, device } => (architecture, architecture, device),
            Self::UpTo(architecture) => (0, architecture, architecture),
        }
    }
}

impl<'a> Image<'a> {
    /// From fatbins, cubins or PTX that are linked together.
    pub fn parse(parts: impl IntoIterator<Item = &'a [u8]>) -> Result<Self, ImageError> {
        let bare = |format, bytes| {
            vec![Code { format, architecture: None, is_specific: false, payload: fatbin::Payload::Plain(bytes) }]
        };
        let file = |bytes: &'a [u8]| match bytes {
            _ if is_fatbin(bytes) => fatbin::entries(bytes),
            [0x7f, b'E', b'L', b'F', ..] => Ok(bare(Format::Cubin, bytes)),
            _ if decode(bytes).contains(".version") => Ok(bare(Format::Ptx, bytes)),
            _ => Err(ImageError::Foreign),
        };
        Ok(Self { files: parts.into_iter().map(file).collect::<Result<_, _>>()? })
    }

    /// Every image in a file, which may also be a program, a library or an object file.
    pub fn all_in(bytes: &'a [u8]) -> Result<Vec<Self>, ImageError> {
        // ELF, PE, and COFF for x86-64.
        if !matches!(bytes, [0x7f, b'E', b'L', b'F', ..] | [b'M', b'Z', ..] | [0x64, 0x86, ..])
            || cubin::is_cubin(bytes)
        {
            return Ok(vec![Self::parse([bytes])?]);
        }
        let file = object::File::parse(bytes)?;
        let fatbins = |name: &str| {
            // A PE image keeps eight characters of a section's name.
            let section = file.section_by_name(name).or_else(|| file.section_by_name(&name[..8]));
            section.map_or(Ok(Vec::new()), |section| fatbin::split(section.data()?))
        };
        let (whole, linked) = (fatbins(".nv_fatbin")?, fatbins("__nv_relfatbin")?);
        let units =
            Some(linked).filter(|parts| !parts.is_empty()).into_iter().chain(whole.into_iter().map(|part| vec![part]));
        let images: Vec<_> = units.map(Self::parse).collect::<Result<_, _>>()?;
        if images.is_empty() { Err(ImageError::NoDeviceCode) } else { Ok(images) }
    }

    /// For each source file, the code that may hold the wanted PTX.
    fn candidates(&self, wanted: Wanted) -> Vec<Vec<&Code<'a>>> {
        let (lowest, highest, device) = wanted.range();
        // A cubin is labelled with what it runs on; only its text says what it was compiled from.
        let may_fit = |code: &&Code| match (code.architecture, code.format) {
            (None, _) => true,
            (Some(own), Format::Ptx) => (lowest..=highest).contains(&own),
            (Some(own), Format::Cubin) => (lowest..=device).contains(&own),
        };
        self.files.iter().map(|file| file.iter().filter(may_fit).collect()).collect()
    }

    /// Stands for all that [`Self::modules`] and [`Self::has_ptx`] depend on. It unpacks nothing.
    pub fn key(&self, wanted: Wanted) -> Key {
        Key::of((wanted, self.has_ptx(), self.candidates(wanted)))
    }

    /// One module for each source file that has the wanted PTX.
    pub fn modules(&self, wanted: Wanted) -> Result<Vec<Module>, ImageError> {
        let (lowest, highest, device) = wanted.range();
        let mut modules = Vec::new();
        for mut candidates in self.candidates(wanted) {
            let suits_device = |code: &Code| {
                code.is_specific == code.architecture.is_some_and(|own| device == u32::MAX || own / 10 == device / 10)
            };
            candidates.sort_by_key(|code| (code.format == Format::Ptx, code.architecture, suits_device(code)));
            for code in candidates.into_iter().rev() {
                let module = code.text()?.map(Module::parse).transpose()?;
                if let Some(module) = module.filter(|module| {
                    module.architecture() <= highest && (module.architecture() >= lowest || code.architecture.is_none())
                }) {
                    modules.push(module);
                    break;
                }
            }
        }
        Ok(modules)
    }

    pub fn has_ptx(&self) -> bool {
        self.files.iter().flatten().any(|code| code.format == Format::Ptx)
    }

    /// The kernels that the image holds as machine code, sorted.
    pub fn compiled_kernels(&self) -> Result<Vec<String>, ImageError> {
        let mut names = std::collections::BTreeSet::new();
        for code in self.files.iter().filter_map(|file| file.iter().rfind(|code| code.format == Format::Cubin)) {
            names.extend(cubin::kernels(&code.payload.bytes()?)?);
        }
        Ok(names.into_iter().collect())
    }
}

impl Code<'_> {
    fn text(&self) -> Result<Option<String>, ImageError> {
        let bytes: Cow<[u8]> = self.payload.bytes()?;
        match self.format {
            Format::Cubin => cubin::embedded_ptx(&bytes),
            Format::Ptx => Ok(Some(decode(&bytes).trim_end_matches('\0').into())),
        }
    }
}
