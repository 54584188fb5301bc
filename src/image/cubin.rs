//! Cubins: their kernels, and the PTX that `-lineinfo` and `-G` leave inside them.

use std::collections::BTreeMap;
use std::fmt::Write;

use object::read::elf::{ElfFile64, FileHeader};
use object::{LittleEndian, Object, ObjectSection, ObjectSymbol, RelocationTarget, elf};

use super::ImageError;
use crate::source::is_system_header;

type Cubin<'a> = ElfFile64<'a, LittleEndian>;

const MACHINE_CUDA: u8 = 190;
/// In a symbol's `st_other`.
const IS_KERNEL: u8 = 0x10;

pub(super) fn is_cubin(elf: &[u8]) -> bool {
    elf.get(18..20) == Some(&[MACHINE_CUDA, 0])
}

/// The length of the ELF file that starts with this 64-byte header; its tables come last.
pub fn elf_length(header: &[u8]) -> Option<usize> {
    let header = elf::FileHeader64::<LittleEndian>::parse(header).ok()?;
    let end = |start: u64, count: u16, size: u16| start.checked_add(u64::from(count) * u64::from(size));
    let sections = end(header.e_shoff(LittleEndian), header.e_shnum(LittleEndian), header.e_shentsize(LittleEndian))?;
    let segments = end(header.e_phoff(LittleEndian), header.e_phnum(LittleEndian), header.e_phentsize(LittleEndian))?;
    sections.max(segments).try_into().ok()
}

pub(super) fn kernels(cubin: &[u8]) -> Result<Vec<String>, ImageError> {
    let cubin = Cubin::parse(cubin)?;
    let kernels = cubin.symbols().filter(|symbol| symbol.kind() == object::SymbolKind::Text && !symbol.is_undefined());
    kernels
        .filter(|symbol| symbol.elf_symbol().st_other.0 & IS_KERNEL != 0)
        .map(|symbol| Ok(symbol.name()?.into()))
        .collect()
}

/// The embedded text has no `.loc`, so those are rebuilt from two line tables: code to PTX, and code to source.
pub(super) fn embedded_ptx(cubin: &[u8]) -> Result<Option<String>, ImageError> {
    let cubin = Cubin::parse(cubin)?;
    // A linker numbers them. With several, the line tables would not say which text they mean.
    let mut texts =
        cubin.sections().filter(|section| section.name().is_ok_and(|name| name.starts_with(".nv_debug_ptx_txt")));
    let Some(text) = texts.next().filter(|_| texts.next().is_none()) else { return Ok(None) };
    let (source, ptx) =
        (rows(&cubin, ".debug_line").unwrap_or_default(), rows(&cubin, ".nv_debug_line_sass").unwrap_or_default());
    let (mut places, mut files) = (BTreeMap::new(), BTreeMap::new());
    for (address, (_, ptx_line)) in ptx {
        if let Some((_, (file, line))) = source.range(address >> 32 << 32..=address).next_back() {
            let count = files.len();
            places.entry(ptx_line).or_insert((*files.entry(file).or_insert(count + 1), line));
        }
    }
    let mut rebuilt = String::new();
    let mut is_between_statements = true;
    for (number, line) in (1..).zip(String::from_utf8_lossy(text.data()?).split('\0')) {
        let code = line.split("//").next().unwrap_or_default().trim();
        if let Some((file, line)) =
            places.get(&number).filter(|_| is_between_statements && !code.starts_with(['.', '{', '(']))
        {
            _ = writeln!(rebuilt, ".loc {file} {line} 0");
        }
        if !code.is_empty() {
            is_between_statements = code.ends_with([';', ':']);
        }
        rebuilt.extend([line, "\n"]);
    }
    for (file, index) in files {
        _ = writeln!(rebuilt, ".file {index} \"{}\"", file.replace('\\', "\\\\").replace('"', "\\\""));
    }
    Ok(Some(rebuilt))
}

/// File and line by address, where an address's upper half is its function's symbol.
fn rows(cubin: &Cubin, name: &str) -> Option<BTreeMap<u64, (String, u64)>> {
    let section = cubin.section_by_name(name)?;
    let mut bytes = section.data().ok()?.to_vec();
    for (at, relocation) in section.relocations() {
        let RelocationTarget::Symbol(symbol) = relocation.target() else { continue };
        let symbol = cubin.symbol_by_index(symbol).ok()?;
        let address = ((symbol.section_index()?.0 as u64) << 32)
            .wrapping_add(symbol.address())
            .wrapping_add_signed(relocation.addend());
        bytes.get_mut(usize::try_from(at).ok()?..)?.get_mut(..8)?.copy_from_slice(&address.to_le_bytes());
    }
    let (table, mut rows, mut offset) = (gimli::DebugLine::new(&bytes, gimli::LittleEndian), BTreeMap::new(), 0);
    while let Ok(program) = table.program(gimli::DebugLineOffset(offset), 8, None, None) {
        offset += program.header().unit_length() + 4;
        let mut program = program.rows();
        while let Some((header, row)) = program.next_row().ok()? {
            let text = |value: gimli::AttributeValue<gimli::EndianSlice<_>>| {
                if let gimli::AttributeValue::String(text) = value {
                    text.to_string_lossy().into_owned()
                } else {
                    String::new()
                }
            };
            let path = row.file(header).map(|file| {
                std::path::Path::new(&file.directory(header).map(text).unwrap_or_default()).join(text(file.path_name()))
            });
            let path = path.unwrap_or_default().display().to_string();
            // Inlined code is preceded by a row for its caller, which then keeps standing for it.
            if let Some(line) = row.line().filter(|_| !row.end_sequence() && !is_system_header(&path)) {
                rows.insert(row.address(), (path, line.get()));
            }
        }
    }
    Some(rows)
}
