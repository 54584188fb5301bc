//! Python programs over the fake driver. `CUGUARD_TEST_PYTHON` names another interpreter.

mod support;

use support::fake::run;
use support::{fixture, line_of};

#[test]
fn a_report_gives_the_python_stacks_of_the_launch_and_of_the_allocation() {
    let (python, script) =
        (std::env::var("CUGUARD_TEST_PYTHON").unwrap_or("python3".into()), fixture("fake/driver.py"));
    let run = run(&format!("{python} {}", script.display()));
    let [launch, allocation, caller] =
        ["# the launch", "# the allocation", "# the caller"].map(|mark| line_of(&script, mark));
    let callers = format!("called from straÿ (driver.py:{caller}), called from <lambda> (driver.py:");
    run.assert_says(&format!("<<<4, 256>>>, called from launch (driver.py:{launch}), {callers}"));
    run.assert_says(&format!("allocated by cuMemAlloc at allocate (driver.py:{allocation}), {callers}"));
    let functions = run.errors()[0]["stack"].as_array().unwrap().iter().map(|frame| frame["symbol"].as_str().unwrap());
    assert_eq!(Vec::from_iter(functions), ["launch", "straÿ", "<lambda>", "<module>"]);
}
