//! Parses an instruction and its operands.

use std::borrow::Cow;

use super::lower::{Lowering, Problem};
use super::{Effect, Instruction, Operand, SymbolKind, Unsupported};
use crate::ptx::{Cursor, Token};

/// A texture's coordinates are the deepest: a vector inside brackets.
const MAX_LIST_DEPTH: u32 = 3;

struct Parser<'a, 'p, 'l> {
    names: &'p mut Lowering<'a, 'l>,
    cursor: Cursor<'a>,
    is_call: bool,
}

pub(super) fn parse_instruction<'a>(
    names: &mut Lowering<'a, '_>,
    cursor: Cursor<'a>,
) -> Result<Instruction<'a>, Problem> {
    let mut parser = Parser { names, cursor, is_call: false };
    let guard = match parser.cursor.eat(b'@').then(|| parser.single(0)).transpose()? {
        None => None,
        Some(Operand::Register(predicate)) => Some((predicate, true)),
        Some(Operand::Not(predicate)) => Some((predicate, false)),
        Some(_) => Err("expected a predicate after `@`".to_owned())?,
    };
    let mut opcode = Cow::Borrowed(parser.cursor.word()?);
    while let Some(modifier) = parser.cursor.dotted() {
        opcode.to_mut().push_str(modifier);
    }
    parser.is_call = opcode.starts_with("call");
    let operands = parser.list(b';', 0)?;
    let instruction = Instruction { guard, effect: Effect::of(&opcode), opcode, operands, location: None };
    if parser.is_call && instruction.call().is_none() {
        return Err(Problem::Unsupported(Unsupported::FunctionPointers));
    }
    Ok(instruction)
}

impl<'a> Parser<'a, '_, '_> {
    fn list(&mut self, close: u8, depth: u32) -> Result<Vec<Operand<'a>>, Problem> {
        if depth > MAX_LIST_DEPTH {
            Err("operands are nested too deeply".to_owned())?;
        }
        let mut items = Vec::new();
        while !self.cursor.eat(close) {
            if !items.is_empty() {
                self.cursor.expect(b',')?;
            }
            let first = self.single(depth)?;
            let is_pair = self.cursor.eat(b'|');
            items.push(if is_pair { Operand::List(b'|', vec![first, self.single(depth)?]) } else { first });
        }
        Ok(items)
    }

    fn single(&mut self, depth: u32) -> Result<Operand<'a>, Problem> {
        match self.cursor.peek() {
            Some(Token::Word(_)) => self.named(""),
            _ if self.cursor.eat(b'{') => Ok(Operand::List(b'{', self.list(b'}', depth + 1)?)),
            _ if self.is_call && self.cursor.eat(b'(') => Ok(Operand::List(b'(', self.list(b')', depth + 1)?)),
            _ if self.cursor.eat(b'[') => self.address(depth),
            _ if self.cursor.eat(b'!') => match self.named("")? {
                Operand::Register(predicate) => Ok(Operand::Not(predicate)),
                _ => Err("expected a predicate after `!`".to_owned())?,
            },
            Some(Token::Number(text)) if Token::Number(text).is_float() => {
                self.cursor.next();
                Ok(Operand::Text(text))
            }
            Some(Token::Mark(b'-')) => {
                let start = self.cursor.rest();
                match Cursor::new(&start[1..]).peek() {
                    Some(Token::Word(_)) if self.cursor.eat(b'-') => self.named("-"),
                    Some(number) if number.is_float() => {
                        self.cursor.nth(1);
                        Ok(Operand::Text(&start[..start.len() - self.cursor.rest().len()]))
                    }
                    _ => Ok(Operand::Integer(self.cursor.integer()?)),
                }
            }
            _ => Ok(Operand::Integer(self.cursor.integer()?)),
        }
    }

    /// The cursor stands after `[`.
    fn address(&mut self, depth: u32) -> Result<Operand<'a>, Problem> {
        let is_named = matches!(self.cursor.peek(), Some(Token::Word(_)));
        let first = match if is_named { self.named("")? } else { Operand::Integer(self.cursor.integer()?) } {
            Operand::Symbol(symbol, offset) => (Operand::Symbol(symbol, 0), offset),
            base => (base, self.offset()?),
        };
        match first {
            (base, 0) if self.cursor.eat(b',') => {
                let mut items = self.list(b']', depth + 1)?;
                items.insert(0, base);
                Ok(Operand::List(b'[', items))
            }
            (base, offset) => Ok(self.cursor.expect(b']').map(|()| Operand::Address(Box::new(base), offset))?),
        }
    }

    fn offset(&mut self) -> Result<i64, String> {
        if matches!(self.cursor.peek(), Some(Token::Mark(b'+' | b'-'))) { self.cursor.integer() } else { Ok(0) }
    }

    fn named(&mut self, before: &'a str) -> Result<Operand<'a>, Problem> {
        let word = self.cursor.word()?;
        let (name, after) = word.split_at(word.bytes().position(|byte| byte == b'.').unwrap_or(word.len()));
        let is_plain = before.is_empty() && after.is_empty();
        Ok(match self.names.resolve(name)? {
            Some(Operand::Register(register)) if !is_plain => Operand::Decorated { before, register, after },
            Some(Operand::Symbol(symbol, _)) if is_plain => {
                if !self.is_call
                    && matches!(self.names.symbol(symbol).kind, SymbolKind::Function(_) | SymbolKind::Builtin(_))
                {
                    return Err(Problem::Unsupported(Unsupported::FunctionPointers));
                }
                Operand::Symbol(symbol, self.offset()?)
            }
            Some(operand) if is_plain => operand,
            None if before.is_empty() && (word.starts_with('%') || word == "_" || word == "WARP_SZ") => {
                Operand::Text(word)
            }
            _ => Err(format!("`{word}` is not declared"))?,
        })
    }
}
