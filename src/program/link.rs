//! Collects what a kernel needs from its module and, for `-rdc` builds, from the modules linked with it.

use std::borrow::Cow;

use rustc_hash::{FxHashMap, FxHashSet};

use super::{Program, Symbol, SymbolId, SymbolKind, Unsupported, contraction, lower, reductions};
use crate::ptx::{FunctionText, Item, Module, Space};

/// Functions that the driver links into any module that declares them.
const BUILTINS: &[&str] = &["vprintf", "malloc", "free", "__assertfail"];

pub(super) struct Linker<'a> {
    pub modules: &'a [Module],
    pub symbols: Vec<Symbol<'a>>,
    /// Functions in the order they were first named, each with its module and symbol.
    needed: Vec<(usize, SymbolId, FunctionText<'a>)>,
    resolved: FxHashMap<(usize, &'a str), SymbolId>,
    taken_names: FxHashSet<&'a str>,
}

impl<'a> Program<'a> {
    pub fn link(modules: &'a [Module], kernel: &'a str) -> Result<Self, Unsupported> {
        let defines = |module: &Module| matches!(module.item(kernel), Some(Item::Function(f)) if f.body.is_some());
        let home = modules.iter().position(defines).ok_or(Unsupported::Missing)?;
        let mut linker = Linker {
            modules,
            symbols: Vec::new(),
            needed: Vec::new(),
            resolved: FxHashMap::default(),
            taken_names: FxHashSet::default(),
        };
        linker.resolve(home, kernel)?;
        let (mut functions, mut version) = (Vec::new(), (0, 0));
        while let Some((module, symbol, text)) = linker.needed.get(functions.len()).cloned() {
            version = version.max(modules[module].version);
            let mut function = lower::run(&mut linker, module, symbol, text)?;
            contraction::keep_fusable(&mut function);
            functions.push(function);
        }
        let mut program = Self { module: &modules[home], version, functions, symbols: linker.symbols };
        reductions::drop_unused_results(&mut program);
        Ok(program)
    }
}

impl Program<'_> {
    /// Gives the kernel's functions and module variables names of their own, to share a module with other kernels.
    pub fn tag_symbols(&mut self, tag: usize) {
        for symbol in &mut self.symbols {
            if matches!(symbol.kind, SymbolKind::ModuleVariable(_) | SymbolKind::Function(1..)) {
                symbol.name = format!("{}$cgk{tag}", symbol.name).into();
            }
        }
    }
}

impl<'a> Linker<'a> {
    /// The top-level symbol that `name` means in `module`, if there is one.
    pub fn resolve(&mut self, module: usize, name: &'a str) -> Result<Option<SymbolId>, Unsupported> {
        if let Some(&symbol) = self.resolved.get(&(module, name)) {
            return Ok(Some(symbol));
        }
        let Some(item) = self.modules[module].item(name) else { return Ok(None) };
        if name.starts_with("cudaLaunchDevice") || name.starts_with("__cudaCDP") || name.starts_with("cudaGetParam") {
            return Err(Unsupported::ChildGrids);
        }
        // Every module that sees a linked name must get the same copy of it.
        let is_linked = !is_definition(&item) || is_visible(&item);
        let offers = |other: &Module| other.item(name).is_some_and(|item| is_definition(&item) && is_visible(&item));
        let symbol = match (is_linked.then(|| self.modules.iter().position(offers)).flatten(), item) {
            (Some(home), _) if home != module => return self.resolve(home, name),
            (_, Item::Variable(variable)) if variable.element.is_empty() => {
                return Err(Unsupported::TextureReference(name.into()));
            }
            (_, Item::Variable(variable)) if variable.is_extern && variable.space != Space::Shared => {
                return Err(Unsupported::Undefined(name.into()));
            }
            (_, Item::Variable(variable)) => self.declare(name, SymbolKind::ModuleVariable(variable)),
            (_, Item::Function(function)) if function.is_kernel && !self.needed.is_empty() => {
                return Err(Unsupported::ChildGrids);
            }
            (_, Item::Function(function)) if function.body.is_some() => {
                let symbol = self.declare(name, SymbolKind::Function(self.needed.len()));
                self.needed.push((module, symbol, function));
                symbol
            }
            (_, Item::Function(function)) if BUILTINS.contains(&name) => {
                let earlier = self.symbols.iter().position(|symbol| symbol.name == name);
                earlier.unwrap_or_else(|| self.declare(name, SymbolKind::Builtin(function.head)))
            }
            (_, Item::Function(_)) => return Err(Unsupported::Undefined(name.into())),
        };
        self.resolved.insert((module, name), symbol);
        Ok(Some(symbol))
    }

    /// Adds a symbol, renamed if the name is taken.
    pub fn declare(&mut self, name: &'a str, kind: SymbolKind<'a>) -> SymbolId {
        let id = self.symbols.len();
        let keeps_name =
            matches!(kind, SymbolKind::Parameter(_) | SymbolKind::ReturnValue) | self.taken_names.insert(name);
        let name = if keeps_name { Cow::Borrowed(name) } else { Cow::Owned(format!("{name}$cg{id}")) };
        self.symbols.push(Symbol { name, kind });
        id
    }
}

fn is_definition(item: &Item) -> bool {
    match item {
        Item::Variable(variable) => !variable.is_extern,
        Item::Function(function) => function.body.is_some(),
    }
}

fn is_visible(item: &Item) -> bool {
    let text = match item {
        Item::Variable(variable) => variable.prefix,
        Item::Function(function) => function.head,
    };
    [".visible", ".weak", ".common"].iter().any(|linkage| text.starts_with(linkage))
}
