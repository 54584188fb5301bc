//! The disk cache, alone and under programs.

mod support;

use std::path::Path;

use cuguard::cache::{Cache, Key};
use support::fake::run;

fn entries(folder: &Path) -> Vec<std::path::PathBuf> {
    Vec::from_iter(std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()))
}

#[test]
fn a_damaged_or_misplaced_entry_is_made_again() {
    let folder = tempfile::tempdir().unwrap();
    let get =
        |key: u8, made: &str| Cache::new(Some(folder.path()), 1 << 20).get_or_make(Key::of(key), || made.to_owned());
    assert_eq!([get(1, "first"), get(1, "second")], ["first", "first"]);
    let path = folder.path().join(Key::of(1u8).name());
    let whole = std::fs::read(&path).unwrap();
    for at in 0..whole.len() {
        let mut flipped = whole.clone();
        flipped[at] ^= 1;
        for damaged in [&flipped[..], &whole[..at]] {
            std::fs::write(&path, damaged).unwrap();
            assert_eq!(get(1, "again"), "again");
        }
    }
    std::fs::copy(&path, folder.path().join(Key::of(2u8).name())).unwrap();
    assert_eq!(get(2, "its own"), "its own");
}

#[test]
fn an_entry_that_another_user_could_have_written_is_not_read() {
    let folder = tempfile::tempdir().unwrap();
    let get = |made: u8| Cache::new(Some(folder.path()), 1 << 20).get_or_make(Key::of(0), || made);
    for path in [folder.path().join(Key::of(0).name()), folder.path().into()] {
        let kept = get(1);
        std::fs::set_permissions(path, std::os::unix::fs::PermissionsExt::from_mode(0o777)).unwrap();
        assert_eq!(get(kept + 1), kept + 1);
    }
}

#[test]
fn it_stays_within_its_size_and_keeps_what_is_used() {
    const LIMIT: u64 = 1 << 20;
    let folder = tempfile::tempdir().unwrap();
    let cache = Cache::new(Some(folder.path()), LIMIT);
    for key in 1..200u32 {
        assert_eq!(cache.get_or_make(Key::of(0u32), || key), 1);
        cache.get_or_make(Key::of(key), || vec![0u8; 30_000]);
        let size: u64 = entries(folder.path()).iter().map(|path| path.metadata().unwrap().len()).sum();
        assert!(size <= LIMIT, "{size}");
    }
}

#[test]
fn a_warm_run_decides_as_a_cold_one_and_each_setting_has_its_own_entries() {
    let home = tempfile::tempdir().unwrap();
    let counted = |flags: &str| {
        let run = run(&format!("XDG_CACHE_HOME={} {flags}./linked tiers", home.path().display()));
        (run.launches(), run.trace.clone(), entries(&home.path().join("cuguard/kernels")).len())
    };
    let cold = counted("");
    assert_eq!((cold.0, cold.2), ([1, 2, 1], 5), "three analyses and two rewritten kernels");
    assert_eq!(counted(""), cold);
    assert_eq!(counted("--keep-going ").2, 7);
}
