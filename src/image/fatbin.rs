//! The fatbin container: a header, and then entries that each hold PTX or a cubin, perhaps compressed.

use std::borrow::Cow;
use std::io::Read;

use super::{Code, Format, ImageError};

const MAGIC: u32 = 0xBA55_ED50;
pub const HEADER_BYTES: usize = 16;
const ENTRY_HEADER_BYTES: usize = 64;
/// Several times the largest entry of any known library.
const MAX_ENTRY_BYTES: usize = 1 << 30;
/// LZ4 cannot shrink anything by more than this.
const MAX_LZ4_RATIO: usize = 256;

const LZ4: u64 = 0x2000;
const ZSTD: u64 = 0x8000;
const SPECIFIC_TARGET: u64 = 0x10_0000 | 0x20_0000;

#[derive(Clone, Copy, Debug, Hash)]
pub(super) enum Payload<'a> {
    Plain(&'a [u8]),
    /// Each with its size once unpacked.
    Lz4(&'a [u8], usize),
    Zstd(&'a [u8], usize),
}

fn damaged(what: impl std::fmt::Display) -> ImageError {
    ImageError::Damaged(format!("fatbin: {what}"))
}

fn field(bytes: &[u8], at: usize, width: usize) -> Option<usize> {
    Some(bytes.get(at..at + width)?.iter().rev().fold(0, |value, &byte| value << 8 | usize::from(byte)))
}

pub fn is_fatbin(start: &[u8]) -> bool {
    start.starts_with(&MAGIC.to_le_bytes())
}

/// The whole length of the fatbin that starts with these bytes, if one does.
pub fn length(header: &[u8]) -> Option<usize> {
    is_fatbin(header).then(|| field(header, 6, 2)?.max(HEADER_BYTES).checked_add(field(header, 8, 8)?))?
}

/// The fatbins of an ELF section, which pads between them with zeros.
pub(super) fn split(mut section: &[u8]) -> Result<Vec<&[u8]>, ImageError> {
    let mut fatbins = Vec::new();
    while let Some(start) = section.iter().position(|&byte| byte != 0) {
        let length = length(&section[start..]).ok_or_else(|| damaged("a header is missing"))?;
        let (fatbin, rest) = section[start..].split_at_checked(length).ok_or_else(|| damaged("it is cut off"))?;
        fatbins.push(fatbin);
        section = rest;
    }
    Ok(fatbins)
}

pub(super) fn entries(fatbin: &[u8]) -> Result<Vec<Code<'_>>, ImageError> {
    let body = field(fatbin, 6, 2).zip(length(fatbin)).and_then(|(start, end)| fatbin.get(start..end));
    let (mut rest, mut entries) = (body.ok_or_else(|| damaged("it is cut off"))?, Vec::new());
    while !rest.is_empty() {
        let code;
        (code, rest) = entry(rest).ok_or_else(|| damaged("an entry does not fit"))?;
        entries.extend(code);
    }
    Ok(entries)
}

/// The first entry, if it is of a kind that cuguard reads, and what follows it.
fn entry(bytes: &[u8]) -> Option<(Option<Code<'_>>, &[u8])> {
    let (header, rest) = bytes.split_at_checked(field(bytes, 4, 4).filter(|&size| size >= ENTRY_HEADER_BYTES)?)?;
    let (padded, rest) = rest.split_at_checked(field(header, 8, 8)?)?;
    let (flags, packed, unpacked) = (field(header, 40, 8)? as u64, field(header, 16, 4)?, field(header, 56, 8)?);
    let payload = match flags {
        _ if flags & LZ4 != 0 => Payload::Lz4(padded.get(..packed)?, unpacked),
        _ if flags & ZSTD != 0 => Payload::Zstd(padded.get(..packed)?, unpacked),
        _ => Payload::Plain(padded),
    };
    let format = match field(header, 0, 2)? {
        1 => Format::Ptx,
        2 => Format::Cubin,
        _ => return Some((None, rest)),
    };
    let architecture = Some(field(header, 28, 4)? as u32);
    Some((Some(Code { format, architecture, is_specific: flags & SPECIFIC_TARGET != 0, payload }), rest))
}

impl<'a> Payload<'a> {
    pub(super) fn bytes(self) -> Result<Cow<'a, [u8]>, ImageError> {
        match self {
            Self::Plain(bytes) => Ok(bytes.into()),
            Self::Lz4(_, size) | Self::Zstd(_, size) if size > MAX_ENTRY_BYTES => {
                Err(damaged("an entry claims more than 1 GiB"))
            }
            Self::Lz4(packed, size) => lz4_flex::block::decompress(packed, size.min(packed.len() * MAX_LZ4_RATIO))
                .map(Cow::from)
                .map_err(damaged),
            Self::Zstd(packed, size) => {
                let (decoder, mut bytes) =
                    (ruzstd::decoding::StreamingDecoder::new(packed).map_err(damaged)?, Vec::new());
                decoder.take(size as u64).read_to_end(&mut bytes).map_err(damaged)?;
                Ok(bytes.into())
            }
        }
    }
}
