//! Splits PTX into statements. Printing them in order gives the source back, byte for byte.

use std::fmt;

use super::{Cursor, SyntaxError, Token, offset_in};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Directive,
    Instruction,
    Label,
    /// The head of a function whose body follows.
    Head,
    Open,
    Close,
    /// Whatever white space and comments follow the last statement.
    End,
}

#[derive(Clone, Copy, Debug)]
pub struct Statement<'a> {
    pub kind: Kind,
    /// White space and comments before the statement.
    pub trivia: &'a str,
    pub text: &'a str,
}

impl fmt::Display for Statement<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}{}", self.trivia, self.text)
    }
}

pub struct Statements<'a> {
    source: &'a str,
    rest: Option<&'a str>,
}

impl<'a> Statements<'a> {
    pub fn new(source: &'a str) -> Self {
        Self::within(source, source)
    }

    /// The statements of `part`, with errors placed in the whole `source`.
    pub fn within(source: &'a str, part: &'a str) -> Self {
        Self { source, rest: Some(part) }
    }
}

impl<'a> Iterator for Statements<'a> {
    type Item = Result<Statement<'a>, SyntaxError>;

    fn next(&mut self) -> Option<Self::Item> {
        let rest = self.rest.take()?;
        let cursor = Cursor::new(rest);
        let (trivia, start) = rest.split_at(offset_in(rest, cursor.rest()));
        Some(measure(cursor).map_err(|problem| SyntaxError::at(self.source, start, problem)).map(|(kind, length)| {
            self.rest = (kind != Kind::End).then(|| &start[length..]);
            Statement { kind, trivia, text: &start[..length] }
        }))
    }
}

/// The kind and length of the statement at the cursor.
fn measure(mut cursor: Cursor) -> Result<(Kind, usize), String> {
    let start = cursor.rest();
    let through_next = |cursor: &Cursor| offset_in(start, cursor.rest()) + 1;
    let kind = match cursor.peek() {
        None => return Ok((Kind::End, 0)),
        Some(Token::Mark(b'{')) => return Ok((Kind::Open, 1)),
        Some(Token::Mark(b'}')) => return Ok((Kind::Close, 1)),
        Some(Token::Mark(b';')) => return Ok((Kind::Directive, 1)),
        Some(Token::Word(".version" | ".target" | ".address_size" | ".file" | ".loc") | Token::Mark(b'#')) => {
            return Ok((Kind::Directive, start.find('\n').unwrap_or(start.len())));
        }
        Some(Token::Word(".section")) => {
            return Ok((Kind::Directive, start.find('}').ok_or("a section is cut off")? + 1));
        }
        Some(Token::Word(word)) if word.starts_with('.') => Kind::Directive,
        Some(Token::Word(_) | Token::Mark(b'@')) => {
            cursor.next();
            if cursor.peek() == Some(Token::Mark(b':')) {
                return Ok((Kind::Label, through_next(&cursor)));
            }
            Kind::Instruction
        }
        Some(_) => return Err(cursor.wanted("a statement")),
    };
    let mut is_function = false;
    loop {
        match cursor.peek() {
            Some(Token::Mark(b';')) => return Ok((kind, through_next(&cursor))),
            Some(Token::Mark(b'{')) if is_function => return Ok((Kind::Head, through_next(&cursor) - 1)),
            Some(Token::Word(".pragma")) if is_function => cursor.skip_past(b';')?,
            Some(Token::Word(".entry" | ".func")) => is_function = cursor.next().is_some(),
            None | Some(Token::Invalid) => return Err(cursor.wanted("`;`")),
            // Most statements hold no comment or string, and a byte search ends those much sooner than the lexer.
            _ if kind == Kind::Instruction || cursor.peek() == Some(Token::Mark(b'=')) => {
                let rest = cursor.rest();
                match memchr::memchr3(b';', b'/', b'"', rest.as_bytes()) {
                    Some(end) if rest.as_bytes()[end] == b';' => return Ok((kind, offset_in(start, rest) + end + 1)),
                    _ => {
                        while cursor.peek().is_some_and(|token| token != Token::Mark(b';')) && cursor.next().is_some() {
                        }
                    }
                }
            }
            _ => drop(cursor.next()),
        }
    }
}
