//! The text of one function's body, with fresh registers and labels.

use std::fmt::{self, Write};

use rustc_hash::FxHashMap;

use crate::program::{Function, Register};

/// Appends one indented line.
macro_rules! put {
    ($writer:expr, $($text:tt)*) => { $writer.line(format_args!($($text)*)) };
}
pub(super) use put;

/// Room for what a line mostly becomes, on each path.
const BYTES_PER_LINE: usize = 96;

/// A register of cuguard's own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Temp {
    class: usize,
    number: usize,
}

/// Each class's name and type. Bytes live in 16-bit registers, since few instructions take narrower ones.
const CLASSES: [(&str, &str); 4] = [("%cgp", "pred"), ("%cgh", "b16"), ("%cgw", "b32"), ("%cgd", "b64")];

fn class_for(bits: u8) -> usize {
    bits.ilog2().saturating_sub(3).max((bits > 1).into()) as usize
}

impl fmt::Display for Temp {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(CLASSES[self.class].0)?;
        out.write_str(itoa::Buffer::new().format(self.number))
    }
}

impl Temp {
    pub fn bits(self) -> u8 {
        [1, 16, 32, 64][self.class]
    }

    /// The type with which to move it.
    pub fn kind(self) -> &'static str {
        CLASSES[self.class].1
    }

    pub fn kind_for(bits: u8) -> &'static str {
        CLASSES[class_for(bits)].1
    }
}

/// A moment at which a register of the program holds a value that checks may want later.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Moment {
    AfterLine(usize),
    StartOfBlock(usize),
}

#[derive(Default)]
pub(super) struct Writer {
    /// The main path, and the rarely run code that follows it.
    text: [String; 2],
    /// Where in each text a moment passes.
    moments: [Vec<(usize, Moment, Register)>; 2],
    pub is_cold: bool,
    temps: [usize; CLASSES.len()],
    labels: usize,
    captures: FxHashMap<(Moment, Register), Temp>,
}

/// Part of the main path, which can be written several times.
pub(super) struct Piece {
    text: String,
    moments: Vec<(usize, Moment, Register)>,
}

impl Writer {
    pub fn for_lines(count: usize) -> Self {
        let text = [(); 2].map(|()| String::with_capacity(count * BYTES_PER_LINE));
        Self { text, moments: [Vec::with_capacity(count), Vec::new()], ..Self::default() }
    }

    pub fn text(&mut self) -> &mut String {
        &mut self.text[usize::from(self.is_cold)]
    }

    pub fn line(&mut self, line: fmt::Arguments) {
        let text = self.text();
        text.push('\t');
        _ = text.write_fmt(line);
        text.push('\n');
    }

    pub fn label(&mut self, label: impl fmt::Display) {
        _ = writeln!(self.text(), "{label}:");
    }

    pub fn new_label(&mut self, purpose: &str) -> String {
        self.labels += 1;
        format!("$cg_{purpose}{}", self.labels)
    }

    pub fn temp(&mut self, bits: u8) -> Temp {
        let class = class_for(bits);
        self.temps[class] += 1;
        Temp { class, number: self.temps[class] - 1 }
    }

    /// A new register holding the result of `opcode` on `sources`.
    pub fn compute(&mut self, bits: u8, opcode: impl fmt::Display, sources: impl fmt::Display) -> Temp {
        let result = self.temp(bits);
        _ = writeln!(self.text(), "\t{opcode} {result}, {sources};");
        result
    }

    pub fn note(&mut self, moment: Moment, register: Register) {
        let position = self.text().len();
        self.moments[usize::from(self.is_cold)].push((position, moment, register));
    }

    /// Takes out the main path from `start` on. A moment right there stays.
    pub fn cut(&mut self, start: usize) -> Piece {
        let kept = self.moments[0].partition_point(|&(position, ..)| position <= start);
        let moments =
            self.moments[0].drain(kept..).map(|(position, moment, register)| (position - start, moment, register));
        Piece { moments: moments.collect(), text: self.text[0].split_off(start) }
    }

    pub fn paste(&mut self, Piece { text, moments }: &Piece) {
        let start = self.text[0].len();
        self.moments[0]
            .extend(moments.iter().map(|&(position, moment, register)| (start + position, moment, register)));
        self.text[0].push_str(text);
    }

    /// A copy of the register, taken each time the moment passes, even if that was already written out.
    pub fn capture(&mut self, moment: Moment, register: Register, bits: u8) -> Temp {
        let known = self.captures.get(&(moment, register)).copied();
        let copy = known.unwrap_or_else(|| self.temp(bits));
        self.captures.insert((moment, register), copy);
        copy
    }

    /// `start` runs before all else.
    pub fn finish(self, function: &Function, start: &str, out: &mut String) {
        for ((name, kind), count) in CLASSES.into_iter().zip(self.temps).filter(|(_, count)| *count > 0) {
            _ = writeln!(out, "\t.reg .{kind} {name}<{count}>;");
        }
        out.push_str(start);
        out.reserve(self.text.iter().map(String::len).sum::<usize>() + BYTES_PER_LINE * self.captures.len());
        for (text, moments) in self.text.iter().zip(&self.moments) {
            let mut written = 0;
            for &(position, moment, register) in moments {
                let Some(copy) = self.captures.get(&(moment, register)) else { continue };
                let source = &function.registers[register];
                let opcode =
                    if source.declaration.bits() == 8 { "cvt.u16.u8".into() } else { format!("mov.{}", copy.kind()) };
                out.push_str(&text[std::mem::replace(&mut written, position)..position]);
                _ = writeln!(out, "\t{opcode} {copy}, {};", source.name);
            }
            out.push_str(&text[written..]);
        }
    }
}
