//! Follows `.loc` directives, and attributes code inlined from the toolkit's headers to the user's line.

use rustc_hash::FxHashMap;

use crate::ptx::{Cursor, Module, Token};
use crate::source::is_system_header;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Location<'a> {
    pub file: &'a str,
    pub line: u32,
    /// No frame of the inlining chain is the user's.
    pub is_system: bool,
}

#[derive(Default)]
pub(super) struct LineTracker<'a> {
    pub current: Option<Location<'a>>,
    /// `inlined_at` names the latest `.loc` of that file, line and column.
    seen: FxHashMap<[u64; 3], Location<'a>>,
    files: FxHashMap<u64, Option<(&'a str, bool)>>,
}

impl<'a> LineTracker<'a> {
    /// The cursor stands after `.loc`.
    pub fn follow(&mut self, module: &'a Module, mut cursor: Cursor) -> Result<(), String> {
        let position = |cursor: &mut Cursor| Ok::<_, String>([cursor.natural()?, cursor.natural()?, cursor.natural()?]);
        let own = position(&mut cursor)?;
        let is_inlined = cursor.any(|token| token == Token::Word("inlined_at"));
        let caller = if is_inlined { Some(position(&mut cursor)?) } else { None };
        let mut plain = |[file, line, _]: [u64; 3]| {
            let describe = || module.file(file).map(|path| (path, is_system_header(path)));
            let (file, is_system) = (*self.files.entry(file).or_insert_with(describe))?;
            (line != 0).then_some(Location { file, line: line as u32, is_system })
        };
        let caller = caller.and_then(|caller| self.seen.get(&caller).copied().or_else(|| plain(caller)));
        let chosen = match (plain(own), caller) {
            (Some(own), Some(caller)) if own.is_system && !caller.is_system => Some(caller),
            (own, _) => own,
        };
        self.seen.extend(chosen.or(caller).map(|location| (own, location)));
        self.current = chosen.or(self.current);
        Ok(())
    }
}
