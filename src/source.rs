//! Tells the user's source files from those of the toolkit and the system, and makes symbol names readable.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Place {
    pub file: String,
    pub line: u32,
}

const TOOLKIT_HEADERS: &[&str] = &[
    "c++/",
    "cccl/",
    "cooperative_groups",
    "crt/",
    "cub/",
    "cuda/",
    "cuda_awbarrier",
    "cuda_bf16",
    "cuda_fp",
    "cuda_pipeline",
    "cuda_runtime",
    "device_atomic_functions",
    "device_functions",
    "mma.h",
    "sm_",
    "thrust/",
    "vector_functions",
];

/// A report names the first frame outside these, since that is the line the user can change.
pub fn is_system_header(path: &str) -> bool {
    let path = path.replace('\\', "/");
    let in_toolkit = |(_, header): (&str, &str)| TOOLKIT_HEADERS.iter().any(|prefix| header.starts_with(prefix));
    path.rsplit_once("/include/").is_some_and(in_toolkit)
        || path.starts_with("/usr/include/")
        || path.ends_with(".stub.c")
        || path.ends_with("nvrtc_builtin_header.h")
        || path.contains("/triton/language/")
}

/// Whether the file is an installed package's, the standard library's, or code that one of those generated.
pub fn is_python_library(path: &str) -> bool {
    let path = path.replace('\\', "/");
    let folders = ["/site-packages/", "/dist-packages/", "/lib/python3", "/lib64/python3", "/Lib/", "/torchinductor_"];
    folders.iter().any(|folder| path.contains(folder)) || path.starts_with("<frozen")
}

/// The last part of a path, which may be another platform's.
pub fn file_name(path: &str) -> &str {
    path.rsplit(['/', '\\']).next().unwrap_or(path)
}

/// The text of a user's file: UTF-8, unless a byte-order mark says otherwise.
pub fn decode(bytes: &[u8]) -> std::borrow::Cow<'_, str> {
    encoding_rs::UTF_8.decode(bytes).0
}

pub fn demangle(name: &str) -> String {
    let symbol = name.starts_with("_Z").then(|| cpp_demangle::Symbol::new(name).ok()).flatten();
    symbol.and_then(|symbol| symbol.demangle().ok()).unwrap_or_else(|| name.into())
}

/// A demangled name without its return type, template arguments and parameters.
pub fn brief(name: &str) -> String {
    let (mut depth, mut kept) = (0u32, String::new());
    for character in name.replace("(anonymous namespace)::", "").chars() {
        match character {
            '<' | '(' => depth += 1,
            '>' | ')' => depth = depth.saturating_sub(1),
            _ if depth == 0 => kept.push(character),
            _ => {}
        }
    }
    kept.trim_end_matches(" const").split_whitespace().next_back().unwrap_or(name).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_users_include_folder_is_not_the_toolkits() {
        assert!(is_system_header("/usr/local/cuda/bin/../targets/x86_64-linux/include/device_atomic_functions.hpp"));
        assert!(!is_system_header("/home/me/cuda/include/kernels.cuh"));
    }

    #[test]
    fn a_c_name_that_spells_a_type_stays_as_it_is() {
        assert_eq!(brief("float* ns::Box<int>::zeros<float>(unsigned long) const"), "ns::Box::zeros");
        assert_eq!(demangle("f"), "f");
        assert_eq!(demangle("_Z4fillPii"), "fill(int*, int)");
    }
}
