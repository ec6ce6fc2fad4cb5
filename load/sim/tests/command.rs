//! The `sim` command as a user runs it.

use std::process::Command;

/// Standard output on success, and standard error on failure.
fn sim(arguments: &str) -> Result<String, String> {
    let output =
        Command::new(env!("CARGO_BIN_EXE_sim")).args(arguments.split(' ')).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

fn first_column(text: &str) -> Vec<&str> {
    text.lines().filter_map(|line| line.split_whitespace().next()).collect()
}

#[test]
fn the_table_puts_the_worst_first() {
    let table = sim("steady slowdown errors --proxy static --seeds 2 --top 2").unwrap();
    assert_eq!(first_column(&table)[..4], ["scenario", "slowdown", "errors", "named"]);
    assert!(table.contains("1 of 3"), "{table}");
}

#[test]
fn a_trace_covers_the_range_asked_for() {
    let trace = sim("slowdown --proxy breaker --trace --from 7.5 --to 9 --step 0.5").unwrap();
    assert_eq!(first_column(&trace)[9..], ["7.50", "8.00", "8.50"]);
    assert!(trace.ends_with("in flight\n"), "{trace}");
}

#[test]
fn bad_arguments_are_explained() {
    assert!(sim("slow").unwrap_err().contains("slowdown"));
    assert!(sim("steady --trace --step NaN").unwrap_err().contains("expected seconds"));
    for range in ["--step 0", "--from 40"] {
        assert!(sim(&format!("steady --trace {range}")).unwrap_err().contains("36.0 s"));
    }
}
