//! `cuguard doctor`

use std::fmt::Write;

use cuguard::doctor::nvml::{self, Xids};
use cuguard::doctor::{Verdict, examine};
use cuguard::report::text::inert;
use serde_json::json;

#[derive(clap::Args)]
pub struct Arguments {
    /// Print JSON instead of text
    #[arg(long)]
    json: bool,
}

/// The exit status is 0 only if every GPU is healthy.
pub fn run(Arguments { json }: &Arguments) -> anyhow::Result<u8> {
    let management = nvml_wrapper::Nvml::init();
    let listener = management.as_ref().ok().and_then(|nvml| Xids::listen(nvml, nvml::devices(nvml)));
    let mut gpus = match examine() {
        Ok(gpus) => gpus,
        Err(absent) => {
            let text = if *json {
                json!({"verdict": Verdict::Installation, "problem": absent.to_string(), "gpus": []}).to_string()
            } else {
                absent.to_string()
            };
            return super::print((text + "\n").as_bytes()).map(|()| 1);
        }
    };
    let xids = listener.map(|listener| Vec::from_iter(std::iter::from_fn(|| listener.next(1).ok()).take(100)));
    gpus.iter_mut().for_each(|gpu| nvml::complete(gpu, management.as_ref(), xids.as_deref()));
    let (verdict, mut text) = (gpus.iter().map(|gpu| gpu.verdict()).max(), String::new());
    if *json {
        let describe = |gpu: &cuguard::doctor::Gpu| json!({"index": gpu.index, "name": gpu.name, "verdict": gpu.verdict(), "evidence": gpu.evidence});
        _ = writeln!(text, "{:#}", json!({"verdict": verdict, "gpus": Vec::from_iter(gpus.iter().map(describe))}));
    }
    for gpu in gpus.iter().filter(|_| !json) {
        _ = writeln!(text, "GPU {} ({}): {}", gpu.index, inert(&gpu.name), gpu.verdict());
        for evidence in &gpu.evidence {
            let mark = if evidence.points_to == Verdict::Healthy { ' ' } else { '!' };
            _ = writeln!(text, "{mark} {:<15} {}", evidence.check, inert(&evidence.result));
        }
    }
    super::print(text.as_bytes()).map(|()| (verdict != Some(Verdict::Healthy)).into())
}
