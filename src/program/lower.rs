//! Flattens a function's nested scopes into one list of lines, with every name resolved.

use std::borrow::Cow;
use std::rc::Rc;

use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use super::link::Linker;
use super::location::LineTracker;
use super::{Function, Label, Line, Operand, Register, RegisterInfo, SymbolId, SymbolKind, Unsupported, operands};
use crate::ptx::{Cursor, Declaration, FunctionText, Kind, Space, Statement, Statements, SyntaxError, Token};

const MAX_SCOPE_DEPTH: usize = 256;

/// A statement's own problem still needs its line; other reasons are complete.
pub(super) enum Problem {
    Syntax(String),
    Unsupported(Unsupported),
}

impl From<String> for Problem {
    fn from(problem: String) -> Self {
        Self::Syntax(problem)
    }
}

#[derive(Default)]
struct Scope<'a> {
    names: FxHashMap<&'a str, Operand<'a>>,
    /// Families such as `%r<8>`, whose members are created on first use.
    numbered: FxHashMap<&'a str, Rc<Declaration<'a>>>,
}

pub(super) struct Lowering<'a, 'l> {
    linker: &'l mut Linker<'a>,
    module: usize,
    function: Function<'a>,
    scopes: Vec<Scope<'a>>,
    register_names: FxHashSet<&'a str>,
    tracker: LineTracker<'a>,
    /// The label just before the current statement, which may name it.
    last_label: Option<&'a str>,
}

pub(super) fn run<'a>(
    linker: &mut Linker<'a>,
    module: usize,
    symbol: SymbolId,
    text: FunctionText<'a>,
) -> Result<Function<'a>, Unsupported> {
    let source = linker.modules[module].text();
    let statements: Vec<_> = Statements::within(source, text.body.unwrap_or(&source[..0])).collect::<Result<_, _>>()?;
    let (labels, label_count) = labels_by_scope(&statements);
    let mut labels = labels.into_iter();
    let (parameters, returns) = (text.parameters.clone(), text.returns.clone());
    let lines = Vec::with_capacity(statements.len());
    let mut lowering = Lowering {
        linker,
        module,
        function: Function { text, symbol, registers: Vec::new(), locals: Vec::new(), lines, label_count },
        scopes: labels.next().into_iter().collect(),
        register_names: FxHashSet::with_capacity_and_hasher(statements.len(), FxBuildHasher),
        tracker: LineTracker::default(),
        last_label: None,
    };
    for (index, parameter) in parameters.into_iter().enumerate() {
        lowering.declare(parameter, SymbolKind::Parameter(index));
    }
    for value in returns {
        lowering.declare(value, SymbolKind::ReturnValue);
    }
    for statement in statements {
        lowering.statement(statement, &mut labels).map_err(|problem| match problem {
            Problem::Syntax(problem) => SyntaxError::at(source, statement.text, problem).into(),
            Problem::Unsupported(why) => why,
        })?;
    }
    Ok(lowering.function)
}

/// Each scope in opening order, holding its labels, which may be used before they stand.
fn labels_by_scope<'a>(statements: &[Statement<'a>]) -> (Vec<Scope<'a>>, Label) {
    let (mut scopes, mut open, mut count) = (vec![Scope::default()], Vec::new(), 0);
    for statement in statements {
        match statement.kind {
            Kind::Open => {
                open.push(scopes.len());
                scopes.push(Scope::default());
            }
            Kind::Close => drop(open.pop()),
            Kind::Label => {
                let scope = &mut scopes[open.last().copied().unwrap_or(0)];
                scope.names.extend(Cursor::new(statement.text).word().map(|name| (name, Operand::Label(count))));
                count += 1;
            }
            _ => {}
        }
    }
    scopes[0].names.reserve(statements.len());
    (scopes, count)
}

impl<'a> Lowering<'a, '_> {
    fn statement(
        &mut self,
        statement: Statement<'a>,
        scopes: &mut impl Iterator<Item = Scope<'a>>,
    ) -> Result<(), Problem> {
        let mut cursor = Cursor::new(statement.text);
        let label = self.last_label.take();
        match (statement.kind, cursor.peek()) {
            (Kind::Open, _) if self.scopes.len() > MAX_SCOPE_DEPTH => Err("scopes are nested too deeply".to_owned())?,
            (Kind::Open, _) => self.scopes.extend(scopes.next()),
            (Kind::Close, _) => drop(self.scopes.pop()),
            (Kind::Label, Some(Token::Word(name))) => {
                self.last_label = Some(name);
                if let Some(Operand::Label(label)) = self.resolve(name)? {
                    self.function.lines.push(Line::Label(label));
                }
            }
            (Kind::Instruction, _) => {
                let mut instruction = operands::parse_instruction(self, cursor)?;
                instruction.location = self.tracker.current;
                self.function.lines.push(Line::Instruction(instruction));
                self.gather_call_arguments();
            }
            (Kind::Directive, Some(Token::Word(".loc"))) => {
                cursor.next();
                self.tracker.follow(&self.linker.modules[self.module], cursor)?;
            }
            (Kind::Directive, Some(Token::Word(".pragma"))) => self.function.lines.push(Line::Pragma(statement.text)),
            (Kind::Directive, Some(Token::Word(".branchtargets"))) => {
                let mut targets = Vec::new();
                for token in cursor.skip(1) {
                    match token {
                        Token::Word(name) if let Some(Operand::Label(target)) = self.resolve(name)? => {
                            targets.push(target)
                        }
                        Token::Mark(b',' | b';') => {}
                        _ => Err("expected a label".to_owned())?,
                    }
                }
                self.innermost().names.extend(label.map(|name| (name, Operand::Targets(targets))));
            }
            (Kind::Directive, Some(Token::Word(".callprototype" | ".calltargets"))) => {
                return Err(Problem::Unsupported(Unsupported::FunctionPointers));
            }
            (Kind::Directive, _) => {
                for declaration in Declaration::parse_statement(statement.text)? {
                    self.declare(declaration, SymbolKind::Local(declaration));
                }
            }
            (Kind::End, _) => {}
            (Kind::Head | Kind::Label, _) => Err("unexpected inside a function".to_owned())?,
        }
        Ok(())
    }

    /// Moves a call's `st.param`s down to it, since no check may branch between them and the call.
    fn gather_call_arguments(&mut self) {
        let Some((Line::Instruction(last), earlier)) = self.function.lines.split_last_mut() else { return };
        let Some((_, arguments)) = last.call() else { return };
        let (mut gathered, mut written) = (earlier.len(), FxHashSet::default());
        for index in (0..earlier.len()).rev() {
            let Line::Instruction(instruction) = &earlier[index] else { break };
            if instruction.ends_block() || instruction.call().is_some() {
                break;
            }
            let slot = instruction.parameter_slot();
            let mut moves = slot.is_some_and(|(slot, _)| arguments.contains(&Operand::Symbol(slot, 0)));
            instruction.for_each_read(|register| moves &= !written.contains(&register));
            instruction.for_each_written(|register| _ = written.insert(register));
            if moves {
                earlier[index..gathered].rotate_left(1);
                gathered -= 1;
            }
        }
    }

    fn innermost(&mut self) -> &mut Scope<'a> {
        self.scopes.last_mut().expect("braces were matched when the module was indexed")
    }

    fn declare(&mut self, declaration: Declaration<'a>, kind: SymbolKind<'a>) {
        let is_local = matches!(kind, SymbolKind::Local(_));
        let operand = match declaration.space {
            Space::Register if declaration.numbered.is_some() => {
                self.innermost().numbered.insert(declaration.name, declaration.into());
                return;
            }
            Space::Register => Operand::Register(self.add_register(declaration.name, declaration.into(), !is_local)),
            _ => {
                let symbol = self.linker.declare(declaration.name, kind);
                self.function.locals.extend(is_local.then_some(symbol));
                Operand::Symbol(symbol, 0)
            }
        };
        self.innermost().names.insert(declaration.name, operand);
    }

    fn add_register(&mut self, name: &'a str, declaration: Rc<Declaration<'a>>, is_parameter: bool) -> Register {
        let id = self.function.registers.len();
        // Without `%` the name could also be a variable's, which it would hide once scopes are gone.
        let is_unique = self.register_names.insert(name) && (is_parameter || name.starts_with('%'));
        let name = if is_unique { Cow::Borrowed(name) } else { Cow::Owned(format!("{name}$cgr{id}")) };
        self.function.registers.push(RegisterInfo { name, declaration, is_parameter });
        id
    }

    /// What `name` means here, if it is declared.
    pub fn resolve(&mut self, name: &'a str) -> Result<Option<Operand<'a>>, Problem> {
        for depth in (0..self.scopes.len()).rev() {
            let scope = &self.scopes[depth];
            if let Some(operand) = scope.names.get(name) {
                return Ok(Some(operand.clone()));
            }
            let first_digit = name.trim_end_matches(|c: char| c.is_ascii_digit()).len();
            let family = (first_digit..name.len()).find_map(|split| {
                let family = scope.numbered.get(&name[..split])?;
                (name[split..].parse().ok() < family.numbered).then(|| Rc::clone(family))
            });
            if let Some(family) = family {
                let operand = Operand::Register(self.add_register(name, family, false));
                self.scopes[depth].names.insert(name, operand.clone());
                return Ok(Some(operand));
            }
        }
        let symbol = self.linker.resolve(self.module, name).map_err(Problem::Unsupported)?;
        Ok(symbol.map(|symbol| Operand::Symbol(symbol, 0)))
    }

    pub fn symbol(&self, id: SymbolId) -> &super::Symbol<'a> {
        &self.linker.symbols[id]
    }
}
