//! Gets the library into a program, which runs as if it stood in cuguard's place. Each platform has the same items.

#[cfg(unix)]
mod unix;
#[cfg(windows)]
mod windows;

#[cfg(unix)]
pub use unix::*;
#[cfg(windows)]
pub use windows::*;

/// Why a program did not run.
pub enum NotRun {
    CannotStart(std::io::Error),
    #[cfg_attr(unix, allow(dead_code, reason = "there, that only shows once the program has run"))]
    CannotCheck(String),
}

impl From<std::io::Error> for NotRun {
    fn from(error: std::io::Error) -> Self {
        Self::CannotStart(error)
    }
}
