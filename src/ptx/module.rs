//! An index of a module's top level. Bodies are only skipped here: most kernels of a library never run.

use std::ops::Range;

use rustc_hash::FxHashMap;

use super::{Cursor, Declaration, Kind, Statement, Statements, SyntaxError, Token, offset_in};

#[derive(Debug)]
pub struct Module {
    text: String,
    /// The PTX ISA version, as (major, minor).
    pub version: (u32, u32),
    /// Such as `sm_90a`.
    pub target: String,
    /// Built with `-G`.
    pub is_debug: bool,
    kernels: Vec<String>,
    entries: FxHashMap<String, Entry>,
    files: FxHashMap<u64, String>,
}

#[derive(Debug)]
enum Entry {
    Variable(Range<usize>),
    Function { head: Range<usize>, body: Option<Range<usize>> },
}

pub enum Item<'a> {
    Variable(Declaration<'a>),
    Function(FunctionText<'a>),
}

#[derive(Clone, Debug)]
pub struct FunctionText<'a> {
    pub name: &'a str,
    pub is_kernel: bool,
    pub head: &'a str,
    pub returns: Vec<Declaration<'a>>,
    pub parameters: Vec<Declaration<'a>>,
    /// What follows the parameters, such as `.maxntid 256, 1, 1`.
    pub directives: &'a str,
    /// The text between the braces; `None` if the function is only declared.
    pub body: Option<&'a str>,
}

impl Module {
    pub fn parse(text: String) -> Result<Self, SyntaxError> {
        let mut module = Self {
            text: String::new(),
            version: (0, 0),
            target: String::new(),
            is_debug: false,
            kernels: Vec::new(),
            entries: FxHashMap::default(),
            files: FxHashMap::default(),
        };
        let mut statements = Statements::new(&text);
        while let Some(statement) = statements.next().transpose()? {
            let body = if statement.kind == Kind::Head { Some(skip_body(&text, &mut statements)?) } else { None };
            module.index(&text, statement, body).map_err(|problem| SyntaxError::at(&text, statement.text, problem))?;
        }
        if module.version == (0, 0) || module.architecture() == 0 {
            return Err(SyntaxError { line: 1, problem: "`.version` or `.target` is missing".into() });
        }
        module.text = text;
        Ok(module)
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    /// The number in the target: 90 for `sm_90a`.
    pub fn architecture(&self) -> u32 {
        self.target.trim_matches(|c: char| !c.is_ascii_digit()).parse().unwrap_or(0)
    }

    pub fn kernels(&self) -> &[String] {
        &self.kernels
    }

    pub fn file(&self, index: u64) -> Option<&str> {
        self.files.get(&index).map(String::as_str)
    }

    pub fn item(&self, name: &str) -> Option<Item<'_>> {
        match self.entries.get(name)? {
            Entry::Variable(range) => {
                let declared = Declaration::parse_statement(&self.text[range.clone()]).ok()?;
                declared.into_iter().find(|declaration| declaration.name == name).map(Item::Variable)
            }
            Entry::Function { head, body } => {
                let body = body.clone().map(|body| &self.text[body]);
                Some(Item::Function(FunctionText { body, ..parse_head(&self.text[head.clone()]).ok()?? }))
            }
        }
    }

    fn index(&mut self, source: &str, statement: Statement, body: Option<Range<usize>>) -> Result<(), String> {
        let start = offset_in(source, statement.text);
        let range = start..start + statement.text.len();
        let mut cursor = Cursor::new(statement.text);
        match (statement.kind, cursor.next()) {
            (Kind::End, _) | (Kind::Directive, Some(Token::Word(".section"))) => {}
            (Kind::Directive, Some(Token::Word(".version"))) => {
                let Some(Token::Number(number)) = cursor.next() else { return Err("expected a version".into()) };
                let parts =
                    number.split_once('.').and_then(|(major, minor)| major.parse().ok().zip(minor.parse().ok()));
                self.version = parts.ok_or("expected a version such as 8.0")?;
            }
            (Kind::Directive, Some(Token::Word(".target"))) => {
                self.target = cursor.word()?.into();
                self.is_debug = cursor.any(|token| token == Token::Word("debug"));
            }
            (Kind::Directive, Some(Token::Word(".address_size"))) if cursor.natural()? != 64 => {
                return Err("only 64-bit addresses are supported".into());
            }
            (Kind::Directive, Some(Token::Word(".file"))) => {
                let (index, Some(Token::Quoted(path))) = (cursor.natural()?, cursor.next()) else {
                    return Err("expected a file name".into());
                };
                self.files.insert(index, unescape(&path[1..path.len() - 1]));
            }
            (Kind::Directive | Kind::Head, _) => match parse_head(statement.text)? {
                Some(function) if body.is_none() && self.entries.contains_key(function.name) => {}
                Some(function) => {
                    self.kernels.extend((function.is_kernel && body.is_some()).then(|| function.name.into()));
                    self.entries.insert(function.name.into(), Entry::Function { head: range, body });
                }
                None => {
                    for declaration in Declaration::parse_statement(statement.text)? {
                        self.entries.insert(declaration.name.into(), Entry::Variable(range.clone()));
                    }
                }
            },
            _ => return Err("expected a directive".into()),
        }
        Ok(())
    }
}

fn skip_body(source: &str, statements: &mut Statements) -> Result<Range<usize>, SyntaxError> {
    let (mut open, mut depth) = (None, 0);
    for statement in statements {
        let Statement { kind, text, .. } = statement?;
        let start = offset_in(source, open.get_or_insert(text)) + 1;
        depth += i64::from(kind == Kind::Open) - i64::from(kind == Kind::Close);
        if depth == 0 {
            return Ok(start..offset_in(source, text));
        }
    }
    Err(SyntaxError::at(source, open.unwrap_or(source), "the function's body is cut off"))
}

/// `None` if the directive is not a function's head.
fn parse_head(head: &str) -> Result<Option<FunctionText<'_>>, String> {
    let mut cursor = Cursor::new(head);
    let Some(keyword) = std::iter::from_fn(|| cursor.dotted()).find(|word| matches!(*word, ".entry" | ".func")) else {
        return Ok(None);
    };
    if cursor.dotted().is_some() {
        return Err("function attributes are not supported".into());
    }
    let returns = Declaration::parse_list(&mut cursor)?;
    let name = cursor.word()?;
    let parameters = Declaration::parse_list(&mut cursor)?;
    let directives = cursor.rest().trim_end();
    Ok(Some(FunctionText { name, is_kernel: keyword == ".entry", head, returns, parameters, directives, body: None }))
}

/// Compilers write the bytes of a path outside ASCII as octal escapes.
fn unescape(text: &str) -> String {
    let mut bytes = Vec::with_capacity(text.len());
    let mut rest = text.as_bytes();
    loop {
        let (byte, tail) = match rest {
            [b'\\', a @ b'0'..=b'3', b @ b'0'..=b'7', c @ b'0'..=b'7', tail @ ..] => {
                ((a - b'0') << 6 | (b - b'0') << 3 | (c - b'0'), tail)
            }
            [b'\\', byte, tail @ ..] | [byte, tail @ ..] => (*byte, tail),
            [] => return String::from_utf8_lossy(&bytes).into_owned(),
        };
        bytes.push(byte);
        rest = tail;
    }
}
