//! `cuguard inspect`

use std::fmt::Write;

use cuguard::analysis::{Analysis, Coverage};
use cuguard::finding::counted;
use cuguard::instrument::spare_words;
use cuguard::program::{Program, Unsupported};
use cuguard::report::text::inert;
use cuguard::source::demangle;

use super::input::Input;

fn describe(Coverage { accesses, checked, against_own_buffer }: Coverage) -> String {
    let share = |count: usize| {
        if count == accesses { String::new() } else { format!(" ({:.1}%)", (1000 * count / accesses) as f32 / 10.0) }
    };
    let all = counted(accesses as u64, "access", "accesses");
    format!(
        "{all}: {checked} checked{}, {against_own_buffer} against their own buffer{}",
        share(checked),
        share(against_own_buffer)
    )
}

/// The lines about a kernel that can be checked.
fn examine(program: &Program) -> Result<(String, Coverage), Unsupported> {
    spare_words(program)?;
    let analysis = Analysis::of(program);
    let mut text = format!("  can be checked ({}); {}\n", inert(&program.module.target), describe(analysis.coverage()));
    if let unchecked @ [_, ..] = &analysis.unchecked_opcodes(program)[..] {
        _ = writeln!(text, "  not checked: {}", inert(&unchecked.join(", ")));
    }
    if !analysis.sites.is_empty() && analysis.sites.iter().all(|site| site.place.is_none()) {
        _ = writeln!(text, "  build with -lineinfo for source lines in reports");
    }
    Ok((text, analysis.coverage()))
}

pub fn run(input: &Input) -> anyhow::Result<()> {
    let (mut text, mut total, mut checkable, mut watched) = (String::new(), Coverage::default(), 0, 0);
    for (name, examined) in input.map_kernels(&|_, program| examine(&program))? {
        _ = writeln!(text, "{}", inert(&demangle(&name)));
        match examined {
            Ok((lines, coverage)) => {
                text += &lines;
                total += coverage;
                checkable += 1;
            }
            Err(why) => {
                _ = writeln!(text, "  can only be watched: {}", inert(&why.to_string()));
                watched += 1;
            }
        }
    }
    let kernels = counted(checkable + watched, "kernel", "kernels");
    _ = writeln!(text, "{kernels}: {checkable} can be checked, {watched} only watched\n{}", describe(total));
    super::print(text.as_bytes())
}
