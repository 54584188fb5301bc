//! Seeded random kernels in CUDA C++, with a brute-force account of the elements that a launch touches.

use std::fmt::{self, Display};

use fastrand::Rng;

pub const BUFFERS: usize = 2;
/// The length of the table of indices, whose entry `i` is `table_entry(i)`.
const TABLE: i128 = 64;
const MAX_STEPS: u32 = 300_000;
const FIXED_NAMES: [&str; 9] = ["tx", "ty", "bx", "by", "width", "blocks", "gid", "n", "m"];
const GID: usize = 6;

fn table_entry(i: i128) -> i128 {
    i * 37 % 101
}

/// The type of all of a kernel's index arithmetic.
#[derive(Clone, Copy, PartialEq)]
enum Int {
    Signed,
    Unsigned,
    Long,
    UnsignedLong,
}

/// How a kernel comes by a buffer.
#[derive(Clone, Copy, PartialEq)]
pub enum Route {
    Argument,
    Field,
    Loaded,
    Called,
    Shared,
}

enum Expr {
    Number(i128),
    Variable(usize),
    Binary(&'static str, Box<Expr>, Box<Expr>),
    Choice(Box<Test>, Box<Expr>, Box<Expr>),
    /// Through a 32-bit `int`.
    Narrowed(Box<Expr>),
    Looked(Box<Expr>),
}

struct Test(Expr, &'static str, Expr);

enum Statement {
    Touch(usize, Expr),
    If(Test, Vec<Statement>),
    Leave(Test),
    For { counter: usize, first: Expr, test: Test, next: Expr, body: Vec<Statement> },
}

pub struct Generated {
    pub name: String,
    int: Int,
    /// Each buffer's route and element size. The first is read, and the second written.
    pub buffers: [(Route, usize); BUFFERS],
    body: Vec<Statement>,
}

#[derive(Clone, Copy, Debug)]
pub struct Launch {
    pub grid: [u32; 2],
    pub block: [u32; 2],
    pub scalars: [i64; 2],
}

/// The least and the greatest element touched.
pub type Touched = [Option<(i128, i128)>; BUFFERS];

fn binary(op: &'static str, a: Expr, b: Expr) -> Expr {
    Expr::Binary(op, Box::new(a), Box::new(b))
}

struct Builder {
    rng: Rng,
    variables: usize,
}

impl Builder {
    fn pick<T: Copy>(&mut self, options: &[T]) -> T {
        options[self.rng.usize(..options.len())]
    }

    fn uniform(&mut self) -> Expr {
        match self.rng.u8(..5) {
            0..3 => Expr::Variable(self.pick(&[4, 7, 7, 8, 8])),
            _ => Expr::Number(self.pick(&[1, 2, 3, 4, 7, 8, 16, 31, 32, 100])),
        }
    }

    fn expr(&mut self, depth: u32) -> Expr {
        let inner = |builder: &mut Self| builder.expr(depth - 1);
        match if depth == 0 { 0 } else { self.rng.u8(..24) } {
            0..6 if self.rng.bool() => {
                Expr::Variable(self.rng.usize(GID..self.variables).max(self.variables - 2).min(self.variables - 1))
            }
            0..6 => Expr::Variable(self.pick(&[0, 1, 2, 3, GID, GID, GID, self.variables - 1])),
            6..10 => binary("+", inner(self), inner(self)),
            10..14 => binary(self.pick(&["+", "-", "*", "*"]), inner(self), self.uniform()),
            14..16 => binary(self.pick(&["/", "%"]), inner(self), self.uniform()),
            16 => binary(self.pick(&["<<", ">>"]), inner(self), Expr::Number(self.pick(&[1, 2, 5]))),
            17 => binary(self.pick(&["&", "|", "^"]), inner(self), self.uniform()),
            18 => binary(self.pick(&["&", "|", "^", "-", "*"]), inner(self), inner(self)),
            19 | 20 => binary(self.pick(&["min", "max"]), inner(self), self.uniform()),
            21 => Expr::Choice(Box::new(self.test(depth - 1)), Box::new(inner(self)), Box::new(inner(self))),
            22 => Expr::Narrowed(Box::new(inner(self))),
            _ => Expr::Looked(Box::new(inner(self))),
        }
    }

    fn test(&mut self, depth: u32) -> Test {
        Test(self.expr(depth), self.pick(&["<", "<", "<", "<", "<=", ">", ">=", "==", "!="]), self.uniform())
    }

    fn block(&mut self, depth: u32) -> Vec<Statement> {
        (0..self.rng.usize(1..=2)).map(|_| self.statement(depth)).collect()
    }

    fn statement(&mut self, depth: u32) -> Statement {
        let (counter, at) = (self.variables, Expr::Variable);
        let (first, relation, limit, next) = match if depth == 0 { 0 } else { self.rng.u8(..12) } {
            0..3 => return Statement::Touch(self.rng.usize(..BUFFERS), self.expr(2)),
            3..6 => return Statement::If(self.test(1), self.block(depth - 1)),
            6 => return Statement::Leave(Test(self.expr(1), self.pick(&[">=", ">", "=="]), self.uniform())),
            7 => (at(GID), "<", self.uniform(), binary("+", at(counter), binary("*", at(4), at(5)))),
            8 => (self.uniform(), self.pick(&[">", ">="]), self.expr(0), binary("-", at(counter), self.uniform())),
            9 if self.rng.bool() => (self.uniform(), ">", Expr::Number(0), binary("/", at(counter), Expr::Number(2))),
            9 => (Expr::Number(1), "<", self.uniform(), binary("*", at(counter), Expr::Number(2))),
            _ if self.rng.bool() => {
                (Expr::Number(0), self.pick(&["<", "<", "!="]), self.expr(1), binary("+", at(counter), Expr::Number(1)))
            }
            _ => (self.expr(0), self.pick(&["<", "<="]), self.uniform(), binary("+", at(counter), self.uniform())),
        };
        self.variables += 1;
        let body = self.block(depth - 1);
        self.variables -= 1;
        Statement::For { counter, first, test: Test(at(counter), relation, limit), next, body }
    }
}

impl Int {
    fn name(self) -> &'static str {
        ["int", "unsigned", "long long", "unsigned long long"][self as usize]
    }

    fn wrapped(self, value: i128) -> i128 {
        [i128::from(value as i32), (value as u32).into(), (value as i64).into(), (value as u64).into()][self as usize]
    }

    /// `None` where C++ leaves the result undefined.
    fn result(self, exact: i128) -> Option<i128> {
        Some(self.wrapped(exact))
            .filter(|&wrapped| wrapped == exact || matches!(self, Self::Unsigned | Self::UnsignedLong))
    }
}

struct Thread {
    int: Int,
    variables: Vec<i128>,
    touched: Touched,
    steps: u32,
}

impl Thread {
    fn value(&self, expr: &Expr) -> Option<i128> {
        let (op, a, b) = match expr {
            Expr::Number(number) => return Some(*number),
            Expr::Variable(index) => return Some(self.variables[*index]),
            Expr::Choice(test, yes, no) => return self.value(if self.holds(test)? { yes } else { no }),
            Expr::Narrowed(inner) => return Some(self.int.wrapped((self.value(inner)? as i32).into())),
            Expr::Looked(inner) => return Some(table_entry(self.value(inner)? & (TABLE - 1))),
            Expr::Binary(op, a, b) => (*op, self.value(a)?, self.value(b)?),
        };
        self.int.result(match op {
            "+" => a + b,
            "-" => a - b,
            "*" => a.wrapping_mul(b),
            "/" => a.checked_div(b)?,
            "%" => self.int.result(a.checked_div(b)?).map(|_| a % b)?,
            "<<" => (a >= 0).then(|| a << b)?,
            ">>" => a >> b,
            "&" => a & b,
            "|" => a | b,
            "^" => a ^ b,
            "min" => a.min(b),
            _ => a.max(b),
        })
    }

    fn holds(&self, Test(a, relation, b): &Test) -> Option<bool> {
        let order = self.value(a)?.cmp(&self.value(b)?);
        Some(if *relation == "!=" {
            order.is_ne()
        } else {
            relation.contains(['<', '=', '>'][(order as i8 + 1) as usize])
        })
    }

    /// False once the thread has left.
    fn run(&mut self, statements: &[Statement]) -> Option<bool> {
        for statement in statements {
            self.steps = self.steps.checked_sub(1)?;
            match statement {
                Statement::Touch(buffer, index) => {
                    let index = i128::from(self.value(index)? as i64);
                    let (low, high) = self.touched[*buffer].unwrap_or((index, index));
                    self.touched[*buffer] = Some((low.min(index), high.max(index)));
                }
                Statement::If(test, body) if self.holds(test)? && !self.run(body)? => return Some(false),
                Statement::Leave(test) if self.holds(test)? => return Some(false),
                Statement::For { counter, first, test, next, body } => {
                    self.variables.resize(*counter, 0);
                    self.variables.push(self.value(first)?);
                    while self.holds(test)? {
                        if !self.run(body)? {
                            return Some(false);
                        }
                        self.variables[*counter] = self.value(next)?;
                    }
                }
                Statement::If(..) | Statement::Leave(_) => {}
            }
        }
        Some(true)
    }
}

impl Generated {
    pub fn new(seed: u64, routes: &[Route]) -> Self {
        let mut builder = Builder { rng: Rng::with_seed(seed), variables: FIXED_NAMES.len() };
        let int = builder.pick(&[Int::Signed, Int::Signed, Int::Unsigned, Int::Unsigned, Int::Long, Int::UnsignedLong]);
        let mut buffers = [0; BUFFERS].map(|_| (builder.pick(routes), builder.pick(&[1, 2, 4, 4, 8])));
        // Unwritten shared memory has no defined value to read.
        if buffers[0].0 == Route::Shared {
            buffers[0].0 = Route::Argument;
        }
        Self { name: format!("kernel_{seed}"), int, buffers, body: builder.block(3) }
    }

    /// `None` if the launch is undefined or too long.
    pub fn touched(&self, Launch { grid, block, scalars }: Launch) -> Option<Touched> {
        let mut thread = Thread { int: self.int, variables: Vec::new(), touched: [None; BUFFERS], steps: MAX_STEPS };
        for id in 0..grid[0] * grid[1] * block[0] * block[1] {
            let (within, which) = (id % (block[0] * block[1]), id / (block[0] * block[1]));
            let [tx, ty, bx, by] = [within % block[0], within / block[0], which % grid[0], which / grid[0]];
            let ids = [tx, ty, bx, by, block[0], grid[0], bx * block[0] + tx].map(i128::from);
            thread.variables = ids.into_iter().chain(scalars.map(|scalar| self.int.wrapped(scalar.into()))).collect();
            thread.run(&self.body)?;
        }
        Some(thread.touched)
    }
}

impl Launch {
    pub fn random(rng: &mut Rng, is_extreme: bool) -> Self {
        let mut scalar = || match rng.u8(..if is_extreme { 8 } else { 2 }) {
            0 => rng.i64(0..12),
            1 | 2 => rng.i64(1..300),
            edge => [1 << 31, 1 << 32, 1 << 30, 0, 1 << 16][usize::from(edge) - 3] + rng.i64(-70..70),
        };
        Self {
            scalars: [scalar(), scalar()],
            grid: [rng.u32(1..4), rng.u32(1..3)],
            block: [rng.u32(1..40), rng.u32(1..3)],
        }
    }
}

fn variable_name(index: usize) -> String {
    FIXED_NAMES.get(index).map_or_else(|| format!("i{index}"), |name| (*name).into())
}

impl Display for Expr {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) => write!(out, "T({number})"),
            Self::Variable(index) => out.write_str(&variable_name(*index)),
            Self::Binary(op @ ("min" | "max"), a, b) => write!(out, "{op}({a}, {b})"),
            Self::Binary(op, a, b) => write!(out, "({a} {op} {b})"),
            Self::Choice(test, yes, no) => write!(out, "({test} ? {yes} : {no})"),
            Self::Narrowed(inner) => write!(out, "T(int({inner}))"),
            Self::Looked(inner) => write!(out, "T(table[{inner} & {}])", TABLE - 1),
        }
    }
}

impl Display for Test {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} {} {}", self.0, self.1, self.2)
    }
}

fn write_block(statements: &[Statement], out: &mut fmt::Formatter<'_>) -> fmt::Result {
    out.write_str("{\n")?;
    for statement in statements {
        match statement {
            Statement::Touch(0, index) => writeln!(out, "sum += READ({index});")?,
            Statement::Touch(_, index) => writeln!(out, "WRITE({index});")?,
            Statement::Leave(test) => writeln!(out, "if ({test}) goto done;")?,
            Statement::If(test, body) => write!(out, "if ({test}) ").and_then(|()| write_block(body, out))?,
            Statement::For { counter, first, test, next, body } => {
                write!(out, "for (T {0} = {first}; {test}; {0} = {next}) ", variable_name(*counter))?;
                write_block(body, out)?;
            }
        }
    }
    out.write_str("}\n")
}

/// Needs `fixtures/generated.h`, which also gives the parameters' meaning.
impl Display for Generated {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [read, written] = [0, 1].map(|buffer| {
            let (route, size) = self.buffers[buffer];
            let base = ["direct_", "fields.pointer_", "loaded->pointer_", "direct_", "shared_"][route as usize];
            format!("((Element<{size}>::Type *){base}{buffer})")
        });
        let [load, store] = self.buffers.map(|(route, _)| route == Route::Called);
        writeln!(out, "#define READ(i) {}", if load { format!("load({read}, i)") } else { format!("{read}[i]") })?;
        writeln!(
            out,
            "#define WRITE(i) {}",
            if store { format!("store({written}, i)") } else { format!("keep({written})[i] = 5") }
        )?;
        write!(out, "KERNEL({}, {})", self.name, self.int.name())?;
        write_block(&self.body, out)?;
        out.write_str("END\n#undef READ\n#undef WRITE\n")
    }
}
