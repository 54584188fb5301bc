//! Tokens, and a cursor over them with one token of lookahead.

use logos::{Lexer, Logos};

/// Deeper than any operand that a compiler writes, and shallow enough for a small stack.
const MAX_NESTING: u32 = 32;

#[derive(Logos, Clone, Copy, Debug, PartialEq, Eq)]
#[logos(skip r"[ \t\r\n\f\u{feff}]+")]
#[logos(skip(r"//[^\n]*", allow_greedy = true))]
#[logos(skip r"/\*([^*]|\*+[^*/])*\*+/")]
pub enum Token<'a> {
    /// A name, an opcode with its modifiers, or a directive.
    #[regex(r"[A-Za-z_$%.]([A-Za-z0-9_$.]|::)*")]
    Word(&'a str),
    #[regex(r"[0-9][0-9A-Za-z_.]*")]
    #[regex(r"[0-9]+\.[0-9]*[eE][+-][0-9]+")]
    Number(&'a str),
    #[regex(r#""([^"\\\n]|\\[^\n])*""#)]
    Quoted(&'a str),
    #[regex(r"[-+*/=<>!~&|^?:;,@#(){}\[\]]", |lexer| lexer.slice().as_bytes()[0])]
    Mark(u8),
    Invalid,
}

pub struct Cursor<'a> {
    lexer: Lexer<'a, Token<'a>>,
    next: Option<Token<'a>>,
}

impl<'a> Cursor<'a> {
    pub fn new(text: &'a str) -> Self {
        let mut cursor = Self { lexer: Token::lexer(text), next: None };
        cursor.next();
        cursor
    }

    pub fn peek(&self) -> Option<Token<'a>> {
        self.next
    }

    /// The text from the next token on.
    pub fn rest(&self) -> &'a str {
        let source = self.lexer.source();
        &source[self.next.map_or(source.len(), |_| self.lexer.span().start)..]
    }

    pub fn eat(&mut self, mark: u8) -> bool {
        self.next == Some(Token::Mark(mark)) && self.next().is_some()
    }

    pub fn expect(&mut self, mark: u8) -> Result<(), String> {
        if self.eat(mark) { Ok(()) } else { Err(self.wanted(&format!("`{}`", mark as char))) }
    }

    pub fn word(&mut self) -> Result<&'a str, String> {
        let Some(Token::Word(word)) = self.next else { return Err(self.wanted("a name")) };
        self.next();
        Ok(word)
    }

    /// Takes the next token if it is a word that starts with a dot.
    pub fn dotted(&mut self) -> Option<&'a str> {
        matches!(self.next, Some(Token::Word(word)) if word.starts_with('.')).then(|| self.word().ok())?
    }

    /// Skips past the next `mark`.
    pub fn skip_past(&mut self, mark: u8) -> Result<(), String> {
        self.find(|token| *token == Token::Mark(mark)).map(drop).ok_or_else(|| format!("missing `{}`", mark as char))
    }

    pub fn wanted(&self, what: &str) -> String {
        match self.next {
            Some(_) => format!("expected {what}, found {:?}", self.lexer.slice().chars().take(40).collect::<String>()),
            None => format!("expected {what}"),
        }
    }

    /// An integer constant expression of `+`, `-`, `*`, `<<` and parentheses, as inline assembly writes them.
    pub fn integer(&mut self) -> Result<i64, String> {
        self.shift(0)
    }

    /// A plain count, which no operator follows.
    pub fn natural(&mut self) -> Result<u64, String> {
        u64::try_from(self.factor(0)?).map_err(|_| "a negative count".to_owned())
    }

    fn shift(&mut self, depth: u32) -> Result<i64, String> {
        let mut value = self.sum(depth)?;
        while self.eat(b'<') {
            self.expect(b'<')?;
            value = value.wrapping_shl(self.sum(depth)? as u32);
        }
        Ok(value)
    }

    fn sum(&mut self, depth: u32) -> Result<i64, String> {
        let mut sum = 0i64;
        loop {
            let mut product = self.factor(depth)?;
            while self.eat(b'*') {
                product = product.wrapping_mul(self.factor(depth)?);
            }
            sum = sum.wrapping_add(product);
            if !matches!(self.next, Some(Token::Mark(b'+' | b'-'))) {
                return Ok(sum);
            }
        }
    }

    fn factor(&mut self, depth: u32) -> Result<i64, String> {
        if depth > MAX_NESTING {
            return Err("an expression is nested too deeply".into());
        }
        match self.next() {
            Some(Token::Mark(b'+')) => self.factor(depth + 1),
            Some(Token::Mark(b'-')) => Ok(self.factor(depth + 1)?.wrapping_neg()),
            Some(Token::Mark(b'~')) => Ok(!self.factor(depth + 1)?),
            Some(Token::Mark(b'(')) => self.shift(depth + 1).and_then(|value| self.expect(b')').map(|()| value)),
            Some(Token::Number(text)) => integer_literal(text).ok_or_else(|| format!("`{text}` is not an integer")),
            _ => Err("expected an integer".into()),
        }
    }
}

impl<'a> Iterator for Cursor<'a> {
    type Item = Token<'a>;

    fn next(&mut self) -> Option<Token<'a>> {
        let following = self.lexer.next().map(|token| token.unwrap_or(Token::Invalid));
        std::mem::replace(&mut self.next, following)
    }
}

impl Token<'_> {
    pub fn is_float(self) -> bool {
        matches!(self, Token::Number(text) if integer_literal(text).is_none())
    }
}

fn integer_literal(text: &str) -> Option<i64> {
    let text = text.strip_suffix('U').unwrap_or(text);
    let (digits, radix) = match text.as_bytes() {
        [b'0', b'x' | b'X', ..] => (&text[2..], 16),
        [b'0', b'b' | b'B', ..] => (&text[2..], 2),
        [b'0', _, ..] => (&text[1..], 8),
        _ => (text, 10),
    };
    u64::from_str_radix(digits, radix).ok().map(u64::cast_signed)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn constant_expressions_follow_precedence() {
        let value = |text| Cursor::new(text).integer();
        assert_eq!(value("4 + 2*8 - 1"), Ok(19));
        assert_eq!(value("+-4"), Ok(-4));
        assert_eq!(value("(1 << 4) * 0x10U"), Ok(256));
        assert_eq!(value("010"), Ok(8));
        assert_eq!(value("18446744073709551615"), Ok(-1));
        assert!(value("0f3F800000").is_err());
        assert!(value(&"(".repeat(1000)).is_err());
    }
}
